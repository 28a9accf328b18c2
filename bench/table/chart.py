"""Draws docs/training.svg from the tables in docs/benchmarks.md."""

import re

from matplotlib import pyplot

from ..driver import ROOT
from .training import AHEAD, CONTENDERS, DIMS, PLAIN

SHOWN = [AHEAD, PLAIN, *(name for name, (environment, *_) in CONTENDERS.items() if environment)]


def main() -> None:
    page = (ROOT / "docs/benchmarks.md").read_text()
    pyplot.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    )
    figure, panels = pyplot.subplots(
        1, len(DIMS), figsize=(9, 2.8), sharey=True, layout="constrained"
    )
    for dim, panel in zip(DIMS, panels, strict=True):
        section = page.partition(f"Dim {dim}, median")[2]
        rates = [float(re.search(rf"\| {re.escape(name)} \| (\S+)", section)[1]) for name in SHOWN]
        colours = ["#1f6feb" if name in (AHEAD, PLAIN) else "#a0a7b0" for name in SHOWN]
        bars = panel.barh([name.replace("`", "") for name in SHOWN], rates, color=colours)
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set(title=f"Million ids a second, dim {dim}", xticks=[], xlim=(0, 1.12 * max(rates)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.savefig(
        ROOT / "docs/training.svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )


if __name__ == "__main__":
    main()
