"""The public names and signatures, so that none changes by accident.

A program that follows the released manual keeps working. A line of api.txt that such a program
could rely on changes only where users gain, and with a step in docs/upgrading.md.
"""

import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from netwrap._utils.errors import import_extra

ROOT = Path(__file__).parents[1]
MODULES = ["netwrap"] + [
    f"netwrap.{name}" for name in ("callbacks", "distances", "metrics", "model_selection")
]


def public_objects():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            if not inspect.ismodule(getattr(module, name)):
                yield f"{module.__name__}.{name}", getattr(module, name)


def own_members(cls):
    """Yield the public members that netwrap defines, as opposed to scikit-learn or torch."""
    for name in dir(cls):
        home = next((base for base in cls.__mro__ if name in vars(base)), object)
        generated = re.fullmatch(r"set_\w+_request", name)
        if not name.startswith("_") and home.__module__.startswith("netwrap") and not generated:
            yield name, vars(home)[name]


def describe(name, function):
    """Yield a line per parameter, so that a new keyword is an addition."""
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(parameters):
        where = position if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.description
        default = (
            "" if p.default is p.empty else f" = {getattr(p.default, '__name__', p.default)!r}"
        )
        yield f"{name}({where}: {p.name}{default})"


def api():
    for name, value in public_objects():
        has_signature = inspect.isfunction(value) or inspect.isfunction(value.__init__)
        by_netwrap = name not in ("netwrap.Infer", "netwrap.callbacks.Context")
        yield from describe(name, value) if has_signature and by_netwrap else [name]
        for member, content in own_members(value) if inspect.isclass(value) else ():
            inherited = name.startswith("netwrap.callbacks.") and not name.endswith(".Callback")
            if inherited and hasattr(import_module("netwrap.callbacks").Callback, member):
                continue
            full = f"{name}.{member}"
            yield from describe(full, content) if inspect.isfunction(content) else [full]


def test_the_api_is_as_pinned():
    pinned = (ROOT / "tests" / "api.txt").read_text().splitlines()
    assert set(pinned) - set(api()) == set(), "Gone or changed; see this file's docstring."
    assert set(api()) - set(pinned) == set(), (
        "To pin these: python -m tests.test_api > tests/api.txt"
    )


def test_public_objects_are_documented():
    overview = (ROOT / "docs" / "api.md").read_text()
    reference = "".join(page.read_text() for page in (ROOT / "docs" / "api").glob("*.md"))
    for name, value in public_objects():
        assert value.__doc__ and f"::: {name}\n" in reference, name
        assert f"`{name.rpartition('.')[2]}`" in overview, name
        for member, content in own_members(value) if inspect.isclass(value) else ():
            assert not inspect.isfunction(content) or inspect.getdoc(getattr(value, member)), member


def test_only_the_listed_modules_are_public():
    found = {path.stem for path in (ROOT / "netwrap").iterdir() if not path.name.startswith("_")}
    found.remove("stored")  # it has names for pickles only
    assert {f"netwrap.{name}" for name in found - {"py"}} == set(MODULES[1:])


def test_importing_loads_no_extra_and_nothing_slow():
    script = (
        "import sys, torch, sklearn; before = set(sys.modules); import netwrap; "
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    slow = {"sklearn.metrics", "sklearn.model_selection", "torch._dynamo", "torch._inductor"}
    extras = {"matplotlib", "pandas", "polars", "rich", "tensorboard", "tqdm", "wandb"}
    assert "netwrap" in loaded and not (slow | extras) & set(loaded)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=re.escape('pip install ".[plot]"')):
        import_extra("matplotlib", "plot")


if __name__ == "__main__":
    print(*api(), sep="\n")
