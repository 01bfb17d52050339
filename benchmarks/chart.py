"""Draws the ratios in some of `benchmarks.einsum`'s JSON files, a row of dots for each family."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot, rc_context


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("docs/performance.svg"))
    options = parser.parse_args()
    families = {}
    for path in options.results:
        for row in json.loads(path.read_text()):
            families.setdefault(row["family"], []).append(row["ratios"]["numpy"])

    figure, axes = pyplot.subplots(figsize=(8, 0.33 * len(families) + 1), layout="constrained")
    for height, ratios in enumerate(families.values()):
        (case,) = axes.plot(ratios, [height] * len(ratios), "o", color="C0", alpha=0.4, mew=0)
        (mean,) = axes.plot(statistics.geometric_mean(ratios), height, "k|", markersize=15, mew=2)
    ticks = [0.5, 1, 2, 4, 8, 16, 32]
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xscale="log", xlabel="times as fast as the fastest peer")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(range(len(families)), families)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend([case, mean], ["one case", "geometric mean"], loc="outside upper right", ncols=2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
