"""Draws the README's chart from the table in docs/benchmarks.md: `python -m benchmarks.chart`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

_DOCS = Path(__file__).parents[1] / "docs"
_JOBS = {
    "`SingleTaskGP` fit on 3,000 wages": "Exact GP fit, 3,000 rows",
    "diamonds, Gaussian": "DataLoader GP, 50,000 rows",
    "Mean and variance at 20,000 points": "GP prediction, 20,000 points",
    "Thompson sampling, 5,000 candidates, 160 MiB": "Thompson sampling, 5,000 points",
    "30,000 × 150 at depth 13, 2 rounds": "XGBoost, 2 trees of depth 13",
}
_SIDES = {"upstream": "#aaaaaa", "safefit": "#1f6fb2"}


def main() -> None:
    rows = (line.strip("| ").split(" | ") for line in (_DOCS / "benchmarks.md").read_text().splitlines())
    table = {job: cells for job, *cells in rows}
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for panel, unit, title in zip(panels, ("s", "MiB"), ("Time", "Peak memory"), strict=True):
        for side, (name, colour) in enumerate(_SIDES.items()):
            texts = [re.findall(rf"([\d.,]+) {unit}\b", table[job][side])[0] for job in _JOBS]
            places = [index + 0.38 * side - 0.19 for index in range(len(_JOBS))]
            bars = panel.barh(places, [float(text.replace(",", "")) for text in texts], 0.36, color=colour, label=name)
            panel.bar_label(bars, [f"{text} {unit}" for text in texts], padding=3, fontsize=9)
        panel.set(title=title, xticks=[])
        panel.margins(x=0.22)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(_JOBS)), list(_JOBS.values()))
    panels[0].invert_yaxis()
    panels[0].legend(frameon=False, loc="lower right")
    figure.savefig(_DOCS / "gains.png", dpi=110)


if __name__ == "__main__":
    main()
