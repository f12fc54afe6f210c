"""Draws the lines that `bench.py` printed for one model, beside the hardware's limit.

python benchmarks/bench_chart.py docs/figures/gpt-oss-20b.jsonl docs/figures/gpt-oss-20b.svg
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from limits import Model
from matplotlib import rcParams
from matplotlib.figure import Figure

COLOURS = {"minimoe": "#1f6fb4", "vllm": "#b5b5b5"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    rates: dict[str, dict[str, float]] = defaultdict(dict)
    for line in map(json.loads, options.results.read_text().splitlines()):
        engine, model = line.pop("engine"), line.pop("model")
        rates[engine] |= line
    limits = {name: limit for name, limit in Model(model).limits().items() if name in rates["minimoe"]}

    rcParams.update({"font.size": 9, "svg.fonttype": "none"})
    figure = Figure(figsize=(7.5, 0.36 * len(limits) + 1), layout="constrained")
    axes = figure.subplots()
    for shift, (engine, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        places = [i + shift for i, name in enumerate(limits) if name in rates[engine]]
        figures = [(rates[engine][name], limit) for name, limit in limits.items() if name in rates[engine]]
        shares = [100 * rate / limit for rate, limit in figures]
        bars = axes.barh(places, shares, 0.4, color=colour, label=engine.replace("vllm", "vLLM"))
        axes.bar_label(bars, [f"{rate:,.0f}" for rate, _ in figures], padding=3, fontsize=8)
    axes.set_yticks(range(len(limits)), list(limits))
    axes.set(xlim=(0, 100), ylim=(len(limits) - 0.5, -0.5), xlabel="Share of the hardware's limit, %")
    axes.set_title(f"{model} on one H100: tokens a second")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(options.chart, dpi=110)


if __name__ == "__main__":
    main()
