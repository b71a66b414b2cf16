"""The Python blocks of each page run, top to bottom, in one namespace."""

import configparser
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
EXCERPT = re.compile(r"^```py\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text())],
    ids=lambda page: page.relative_to(ROOT).as_posix().removeprefix("docs/"),
)
def test_examples_run(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", script)
    for number, block in enumerate(BLOCK.findall(page.read_text()), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), vars(script))


def test_blocks_that_need_a_launcher_or_a_download_are_parts_of_tested_scripts():
    def lines(text):
        return "\n".join(line.strip() for line in text.splitlines())

    scripts = [lines(path.read_text()) for path in (ROOT / "examples").glob("*.py")]
    excerpts = [block for page in PAGES for block in EXCERPT.findall(page.read_text())]
    assert excerpts and all(any(lines(block) in each for each in scripts) for block in excerpts)


def test_each_guide_opens_with_an_example():
    for page in (ROOT / "docs" / "guides").glob("*.md"):
        assert BLOCK.search(page.read_text().partition("\n## ")[0]), page.name


@pytest.mark.parametrize(
    "start", [ROOT / "README.md", ROOT / "docs" / "index.md"], ids=["readme", "index"]
)
def test_the_way_in_links_to_every_page(start):
    linked = {start.parent / link for link in re.findall(r"\]\(([^)#:]+)[)#]", start.read_text())}
    pages = {page for page in PAGES[1:] if page != start and page.parent.name != "api"}
    assert pages <= linked and all(path.exists() for path in linked)


def test_the_overview_names_every_extra():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    overview = (ROOT / "docs" / "index.md").read_text()
    assert [x for x in setup["options.extras_require"] if f"`{x}`" not in overview] == []


def test_the_demo_prints_the_table_and_the_accuracy(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    printed = capsys.readouterr().out
    assert "valid_accuracy" in printed and float(printed.split()[-1]) > 0.95


def test_the_site_builds_without_a_warning(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    assert "predict_batch_size" in (tmp_path / "api/nets/index.html").read_text()
    page = (tmp_path / "api/ensembles/index.html").read_text()
    inherited, wrapped = "TabularClassifier.export", "NeuralNetTransformer.transform"
    assert all(f'id="netwrap.{name}"' in page for name in (inherited, wrapped))
