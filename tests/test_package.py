"""The installed package runs the README's examples, outside the checkout and with only pandas."""

import configparser
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.test_docs import BLOCK

ROOT = Path(__file__).parents[1]


def lend(requirements, site):
    """Link these packages and all that they need into `site`, so torch is not installed again."""
    waiting, seen = [Requirement(line) for line in requirements], set()
    while waiting:
        wanted = waiting.pop()
        if str(wanted) in seen:
            continue
        seen.add(str(wanted))
        found = distribution(wanted.name)
        for name in {path.parts[0] for path in found.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(found.locate_file(name))
        for each in map(Requirement, found.requires or ()):
            extras = ({"extra": extra} for extra in ("", *wanted.extras))
            if not each.marker or any(map(each.marker.evaluate, extras)):
                waiting.append(each)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_runs_the_readme_examples(source, tmp_path):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(list(map(str, command)), cwd=tmp_path, env=env, text=True)

    venv, requirement = tmp_path / "venv", f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    python, (site,) = venv / "bin" / "python", venv.glob("lib/*/site-packages")
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    needed = setup["options"]["install_requires"], setup["options.extras_require"]["pandas"]
    lend("\n".join(needed).split(), site)

    pip = [sys.executable, "-m", "pip", "--python", python]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, requirement)
        (requirement,) = tmp_path.glob("netwrap-*.whl")
    run(*pip, "install", "--no-deps", requirement)  # an upgrade would write through the links
    assert (site / "netwrap" / "py.typed").exists()

    examples = BLOCK.findall((ROOT / "README.md").read_text())
    scores = run(python, "-c", "\n".join(examples)).split()
    assert len(scores) == len(examples) and min(map(float, scores)) > 0.9

    plot = "import netwrap; netwrap.History([{'epoch': 1, 'train_loss': 1.0}]).plot()"
    failed = subprocess.run([python, "-c", plot], cwd=tmp_path, text=True, capture_output=True)
    assert 'pip install ".[plot]"' in failed.stderr
