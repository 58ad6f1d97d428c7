"""Time against the share of tiles that a mask keeps. As a command, this plots an earlier run."""

from __future__ import annotations

import argparse
import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from benchmarks import masks, plot, report
from benchmarks.masked import TILE
from benchmarks.suite import FORWARD, TRAINING, Options, Result, Suite

PERCENTAGES = {f"density-{percent}": percent for percent in (100, 50, 25, 12, 6, 2)}


def _measure(name: str, options: Options) -> Result:
    """The row sparse-mask-bias, at another density."""
    diagonal = TILE / masks.SPARSE_SHAPE.queries
    share = (PERCENTAGES[name] / 100 - diagonal) / (1 - diagonal)
    mask = functools.partial(masks.sparse_mask, share=share)
    row = masks.ROWS["sparse-mask-bias"]._replace(mask=mask, bar=None)
    return masks.measure_row(name, row, ["Flex"], options)


SUITE = Suite("density", list(PERCENTAGES), _measure)


def draw(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    for panel, name in zip(figure.subplots(1, 2), (FORWARD, TRAINING), strict=True):
        curves: dict[str, list[tuple[int, float]]] = {}
        for result in sorted(results, key=lambda result: PERCENTAGES[result.row]):
            for contender, figures in result.figures.items():
                if (time := figures.time(name)) is not None:
                    curves.setdefault(contender, []).append((PERCENTAGES[result.row], time))
        for contender, points in curves.items():
            label = contender if contender in ("Flex", "fmha") else f"fmha {contender}"
            color = plot.COLORS.get(contender)
            panel.loglog(*zip(*points, strict=True), "o-", label=label, color=color)
        ticks = list(PERCENTAGES.values())
        if curves:
            slope = min(time / percent for points in curves.values() for percent, time in points)
            ideal = [slope * tick for tick in ticks]
            panel.plot(ticks, ideal, ":", color="#777777", label="in proportion")
            panel.legend(frameon=False)
        panel.set_xticks(ticks, [f"{tick}%" for tick in ticks])
        panel.yaxis.set_major_formatter("{x:g}")
        panel.set(xlabel=f"{TILE}x{TILE} tiles kept", ylabel=f"{name}, ms")
        panel.grid(which="both", axis="y", color="#e4e4e4")
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.density", description=__doc__)
    parser.add_argument("json", type=Path, help="written by: python -m benchmarks --rows density")
    parser.add_argument("plot", type=Path, help="the .png or .svg file to draw")
    args = parser.parse_args()
    if importlib.util.find_spec("matplotlib") is None:
        parser.error("this needs matplotlib: pip install matplotlib")
    try:
        setting, results = report.load(args.json)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not (results := [result for result in results if result.row in PERCENTAGES]):
        parser.error(f"{args.json} holds no such times; run: python -m benchmarks --rows density")
    draw(results, f"A sparse mask and a trainable bias on {setting['gpu']}", args.plot)


if __name__ == "__main__":
    main()
