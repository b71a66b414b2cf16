"""Draw docs/speed.svg from the table of networks in docs/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLORS = {"hand-tuned loop": "#9aa5b1", "netwrap": "#d95f02"}


def read_table():
    """Return a dict for each network, by the names of the columns."""
    section = (DOCS / "performance.md").read_text().partition("## Small networks")[2]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    header, _, *rows = ([x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows if "mean" not in row[0]]


if __name__ == "__main__":
    networks = sorted(read_table(), key=lambda row: float(row["netwrap"]))
    names = [row["network"] for row in networks]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "netwrap"})
    figure, panel = plt.subplots(figsize=(11, 3.6), layout="tight")
    for offset, (column, color) in zip((-0.2, 0.2), COLORS.items(), strict=True):
        places = [index + offset for index in range(len(names))]
        speeds = [float(row[column]) for row in networks]
        panel.bar(places, speeds, 0.4, color=color, label=column)
    panel.bar_label(panel.containers[-1], fmt="%.1f×", padding=2)
    panel.axhline(1, color="black", linewidth=0.8, linestyle="--", label="plain loop")
    panel.set_xticks(range(len(names)), names, rotation=35, ha="right")
    panel.set(yticks=[], xlim=(-0.6, len(names) - 0.4))
    panel.spines[["top", "right", "left"]].set_visible(False)
    panel.legend(frameon=False, loc="upper left")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
