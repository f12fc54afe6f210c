"""Draws the results of `operators.py --json`: each case's share of the card's limit, beside torch's.

python benchmarks/operators_chart.py RESULTS.json CHART.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLUMNS = 3
OURS, THEIRS = "#1f6fb4", "#b5b5b5"


def label(time: float) -> str:
    return f"{time:.{1 if time < 100 else 0}f}"


def draw(axes: Axes, rows: list[dict[str, Any]], height: int) -> None:
    for line, row in enumerate(rows):
        ours = row["times"]["minimoe"]
        others = [time for name, time in row["times"].items() if name != "minimoe"]
        axes.barh(line - 0.2, 100 * row["limit"] / ours, 0.4, color=OURS)
        axes.text(128, line, label(ours), color=OURS, ha="right", va="center")
        if others:
            axes.barh(line + 0.2, 100 * row["limit"] / min(others), 0.4, color=THEIRS)
            axes.text(152, line, label(min(others)), color="#666666", ha="right", va="center")
    axes.set_yticks(range(len(rows)), [f"{row['operator']}  {row['shape']}" for row in rows])
    axes.set_xticks([0, 50, 100], ["0", "50%", "100%"])
    axes.set(xlim=(0, 153), ylim=(height - 0.4, -0.6))
    axes.axvline(100, color="black", linewidth=0.5)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    report = json.loads(options.results.read_text())
    rows = report["results"]
    height = max(30, -(-len(rows) // COLUMNS))
    parts = [rows[first : first + height] for first in range(0, len(rows), height)]

    rcParams.update({"font.size": 8, "svg.fonttype": "none"})
    figure = Figure(figsize=(5.2 * len(parts), 0.2 * height + 1), layout="constrained")
    for axes, part in zip(figure.subplots(1, len(parts), squeeze=False)[0], parts, strict=True):
        draw(axes, part, height)
    figure.suptitle(
        f"Share of the card's limit, and microseconds: minimoe in blue, torch in grey\n{report['card']}",
        size=11,
    )
    figure.savefig(options.chart, dpi=110)


if __name__ == "__main__":
    main()
