import runpy
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def assert_clean_with_a_plot(notebook):
    assert any("image/png" in output.get("data", ()) for output in outputs(notebook))
    assert not [each for each in outputs(notebook) if each.output_type == "error"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_is_stored_with_its_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    assert_clean_with_a_plot(notebook)
    assert not [each for each in outputs(notebook) if "Warning" in each.get("text", "")]


@pytest.mark.parametrize("path", NOTEBOOKS[:2], ids=lambda path: path.stem)
def test_runs(path):
    assert_clean_with_a_plot(runpy.run_path(str(FOLDER / "run.py"))["execute"](path))
