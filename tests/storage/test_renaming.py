"""Renaming netwrap's private files, classes and attributes leaves all stored data readable."""

import ast
import os
import pickletools
import subprocess
import sys
from pathlib import Path

import netwrap
from tests.fixtures import stored

ROOT = Path(__file__).parents[2]
SUFFIX = "_renamed"
PUBLIC_MODULES = (netwrap, netwrap.callbacks, netwrap.distances, netwrap.metrics)
# Of tasks, the schema and the progress. Each is also a key of the format, which must stay.
FIELDS = {"ragged", "one_vs_rest", "log_rates", "gives_variance", "is_probed", "restored_epoch"}
# The entries of a pickled net that are no attributes.
PICKLE_KEYS = {"_stored", "_plain", "_tensor_hooks", "_assigned"}

TESTS = [
    "test_released_kinds.py",
    "test_released.py::test_fitted_pickles",
    "test_released.py::test_pickles_of_the_other_public_objects",
    "test_released.py::test_an_unfinished_fit_resumes_to_the_same_result",
    "test_released.py::test_the_kinds_that_came_with_format_2",
    "test_released.py::test_pickles_from_within_a_fit_predict_and_train_on",
    "test_released.py::test_skops_files_predict_as_they_did",
]
RUN_TESTS = """
import os, sys

# An editable install would find the files under their present names.
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
import netwrap, pytest

assert netwrap.__file__.startswith(os.getcwd())
sys.exit(pytest.main(["-xq", "--noconftest", "-pno:cacheprovider", "-knot joblib", *sys.argv[1:]]))
"""


def renamed_module(dotted):
    parts = dotted.split(".")
    return ".".join(x + SUFFIX if is_private(parts, i) else x for i, x in enumerate(parts))


def is_private(parts, index):
    return parts[0] == "netwrap" and any(part.startswith("_") for part in parts[: index + 1])


def private_classes(tree):
    public = {name for module in PUBLIC_MODULES for name in module.__all__}
    public |= set(netwrap.model_selection.__all__)
    return {node.name for node in tree.body if isinstance(node, ast.ClassDef)} - public


def pickled_attributes(trees):
    """Find the private attributes that netwrap assigns, and that the stored pickles hold."""
    nodes = (node for tree in trees for node in ast.walk(tree))
    assigned = {x.attr for x in nodes if isinstance(x, ast.Attribute) and type(x.ctx) is ast.Store}
    words = set()
    for path in stored.FOLDER.glob("*/*/*.pkl"):
        words |= {x for _, x, _ in pickletools.genops(path.read_bytes()) if isinstance(x, str)}
    private = {x for x in assigned & words if x.startswith("_") and not x.startswith("__")}
    of_torch = set(vars(netwrap.MLP(1, 1)))
    return private - PICKLE_KEYS - of_torch


def rename(module, trees, classes, attributes):
    """Rename in one file what a refactoring tool would."""
    imported = {}  # netwrap's modules, by their names in this file
    names = attributes | FIELDS
    for node in ast.walk(trees[module]):  # imports come before their uses
        if isinstance(node, ast.ImportFrom) and node.module in trees:
            for alias in node.names:
                local, full = alias.asname or alias.name, f"{node.module}.{alias.name}"
                if full in trees:
                    imported[local] = full
                    alias.name = renamed_module(full).rpartition(".")[2]
                elif alias.name in classes[node.module] | names:
                    alias.name += SUFFIX
                alias.asname = local + SUFFIX if local in names else local
            node.module = renamed_module(node.module)
        elif isinstance(node, ast.Attribute):
            home = imported.get(getattr(node.value, "id", None))
            if node.attr in names or node.attr in classes.get(home, ()):
                node.attr += SUFFIX
        elif isinstance(node, ast.Constant):
            if node.value in attributes and not module.endswith(".legacy"):
                node.value += SUFFIX
        elif isinstance(node, ast.Name | ast.arg | ast.keyword | ast.FunctionDef | ast.ClassDef):
            field = next(x for x in ("id", "arg", "name") if hasattr(node, x))
            if getattr(node, field) in names | classes[module]:
                setattr(node, field, getattr(node, field) + SUFFIX)


def write_renamed_package(folder):
    paths = {}
    for path in (ROOT / "netwrap").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    trees = {module: ast.parse(path.read_text()) for module, path in paths.items()}
    classes = {module: private_classes(tree) for module, tree in trees.items()}
    attributes = pickled_attributes(trees.values())
    assert len(attributes) > 20

    for module, path in paths.items():
        rename(module, trees, classes, attributes)
        source = ast.unparse(trees[module])
        if module.endswith(".legacy"):  # the one edit that a rename needs: a row for an attribute
            rows = [("*", name, name + SUFFIX) for name in sorted(attributes)]
            source += f"\nRENAMED_ATTRIBUTES += {rows}\n"
        target = folder.joinpath(*renamed_module(module).split("."))
        target = target / path.name if path.name == "__init__.py" else target.with_suffix(".py")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(source)


def test_all_stored_data_opens_and_resumes_after_a_rename(tmp_path):
    write_renamed_package(tmp_path)
    assert not (tmp_path / "netwrap" / "_storage").exists()
    tests = [str(Path(__file__).parent / name) for name in TESTS]
    result = subprocess.run(
        [sys.executable, "-c", RUN_TESTS, *tests],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
