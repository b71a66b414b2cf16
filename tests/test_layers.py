"""The shape of the source: imports point one way, and the layers keep to their interfaces."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "netwrap").rglob("*.py"))
}
LAYERS = """_utils _history _data _tasks _modules _model _checks _storage _export _kernels _capture
    _training distances metrics callbacks stored _estimators _packs _ensembles _wrappers _loading
    model_selection
""".split()  # noqa: SIM905


def imports(name):
    """Name the files that one imports, also inside functions and for type checkers."""
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom) and node.module in FILES:
            for alias in node.names:
                full = f"{node.module}.{alias.name}"
                yield full if full in FILES else node.module


def test_no_import_runs_in_a_circle():
    graph = {name: set(imports(name)) for name in FILES}
    assert "netwrap._model.model" in graph["netwrap._training.state"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_below(layer):
    own = [name for name in FILES if name.split(".")[1:2] == [layer]]
    used = {other.split(".")[1] for name in own for other in imports(name)}
    assert own and used <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_every_file_is_in_a_layer():
    assert {name.split(".")[1] for name in FILES if name != "netwrap"} == set(LAYERS)


@pytest.mark.parametrize(
    ("folder", "pattern"),
    [
        ("netwrap", r"\bnet: Any\b"),
        ("netwrap.callbacks", r"\bctx(\.\w+)*\._"),
        ("netwrap", r"^\s*(from|import) sklearn[\w.]*\._"),
        ("netwrap", r"warnings\.warn\((?!message)"),
    ],
)
def test_what_the_source_never_says(folder, pattern):
    texts = {name: path.read_text() for name, path in FILES.items() if name.startswith(folder)}
    assert texts and [name for name in texts if re.search(pattern, texts[name], re.M)] == []


def test_the_architecture_page_has_the_layers_in_order_and_names_only_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    table = page[page.index("| layer |") : page.index("## ", page.index("| layer |"))]
    rows = [line.split("|")[1] for line in table.splitlines()[2:] if line.startswith("|")]
    assert [name for row in rows for name in re.findall(r"`(\w+)", row)] == LAYERS[::-1]
    for path in re.findall(r"`(\w+/[\w/]+\.py)`", page):
        assert (ROOT / "netwrap" / path).exists() or (ROOT / path).exists(), path
