"""The installed package runs the README's example, outside the checkout and without extras."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.test_docs import BLOCK

ROOT = Path(__file__).parents[1]


def run(*command, cwd=None):
    return subprocess.check_output(list(map(str, command)), cwd=cwd, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_runs_the_readme_example(source, tmp_path):
    python, requirement = tmp_path / "venv" / "bin" / "python", f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(python, "-m", "pip", "install", f"torch=={torch.__version__.partition('+')[0]}")
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, requirement)
        (requirement,) = tmp_path.glob("netwrap-*.whl")
    run(python, "-m", "pip", "install", requirement)

    example = BLOCK.search((ROOT / "README.md").read_text())[1]
    assert re.search(r"0\.9\d", run(python, "-c", example, cwd=tmp_path))
    assert list((tmp_path / "venv").glob("lib/*/site-packages/netwrap/py.typed"))
    plot = "import netwrap; netwrap.History([{'epoch': 1, 'train_loss': 1.0}]).plot()"
    failed = subprocess.run([python, "-c", plot], cwd=tmp_path, text=True, capture_output=True)
    assert 'pip install ".[plot]"' in failed.stderr
