"""Draw docs/speed.svg from the training table in docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    table = (DOCS / "performance.md").read_text().partition("## Training")[2].split("\n\n")[2]
    header, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "netwrap"})
    figure, panels = plt.subplots(1, 4, figsize=(11, 2.7), sharex=True, sharey=True, layout="tight")
    for column, panel in enumerate(panels, 1):
        names, speeds = zip(*((r[0], float(r[column])) for r in rows if r[column]), strict=True)
        colors = ["#d95f02" if name.startswith("netwrap") else "#9aa5b1" for name in names]
        panel.bar_label(panel.barh(names, speeds, color=colors), fmt="%.1f×", padding=2)
        panel.set(title=header[column], xticks=[], xlim=(0, 10))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
