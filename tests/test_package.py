"""The installed package runs the README's examples, outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.test_docs import BLOCK

ROOT = Path(__file__).parents[1]
EXTRAS = """matplotlib mlflow onnx onnxruntime onnxscript optuna polars pyarrow tensorboard tqdm
    wandb""".split()  # noqa: SIM905


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(list(map(str, command)), cwd=cwd, env=env, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_runs_the_readme_examples(source, tmp_path):
    venv, requirement = tmp_path / "venv", f"netwrap[pandas] @ git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    python, (site,) = venv / "bin" / "python", venv.glob("lib/*/site-packages")
    # It borrows this environment's packages, so that torch is not installed again.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    pip = [python, "-m", "pip", "--disable-pip-version-check"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, requirement, cwd=tmp_path)
        requirement = f"{next(tmp_path.glob('netwrap-*.whl'))}[pandas]"
    run(*pip, "install", "--ignore-installed", "--no-deps", requirement, cwd=tmp_path)
    report = run(*pip, "inspect", "--path", site, cwd=tmp_path)
    (installed,) = json.loads(report)["installed"]
    assert 'pandas; extra == "pandas"' in installed["metadata"]["requires_dist"]
    assert (site / "netwrap" / "py.typed").exists()

    (site / "without_extras.pth").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({EXTRAS}))"
    )
    examples = BLOCK.findall((ROOT / "README.md").read_text())
    script = "\n".join([*examples, "import netwrap; print(netwrap.__file__)"])
    *scores, location = run(python, "-c", script, cwd=tmp_path).splitlines()
    assert len(scores) == len(examples) and min(map(float, scores)) > 0.9
    assert Path(location).is_relative_to(site)

    plot = "import netwrap; netwrap.History([{'epoch': 1, 'train_loss': 1.0}]).plot()"
    failed = subprocess.run([python, "-c", plot], cwd=tmp_path, text=True, capture_output=True)
    assert 'pip install ".[plot]"' in failed.stderr
