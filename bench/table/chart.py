"""Draws docs/training.svg from the tables in docs/benchmarks.md."""

import re

from matplotlib import pyplot

from ..driver import ROOT
from .many import DIMS, FBGEMM, OURS, SPARSE
from .shapes import SHAPES

SHOWN = {OURS: "#1f6feb", FBGEMM: "#6e7781", SPARSE: "#c4cad1"}


def main() -> None:
    page = (ROOT / "docs/benchmarks.md").read_text()
    pyplot.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    )
    figure, panels = pyplot.subplots(
        1, len(DIMS), figsize=(9, 3.4), sharey=True, layout="constrained"
    )
    for dim, panel in zip(DIMS, panels, strict=True):
        section = page.partition(f"26 tables of dim {dim}, M ids/s")[2]
        for place, (name, colour) in enumerate(SHOWN.items()):
            cells = re.search(rf"\| {re.escape(name)} \|(.*)\|", section)[1].split("|")
            rates = [float(cell.split()[0]) for cell in cells]
            places = [at + (place - 1) * 0.28 for at in range(len(rates))]
            label = "Shardwell" if name == OURS else name.replace("`", "")
            bars = panel.barh(places, rates, 0.26, color=colour, label=label)
            panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set(title=f"26 tables of dim {dim}: million ids a second", xticks=[])
        panel.set_yticks(range(len(SHAPES)), list(SHAPES))
        panel.margins(x=0.12)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(
        ROOT / "docs/training.svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )


if __name__ == "__main__":
    main()
