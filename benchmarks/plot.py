"""Throughput of each contender on each row, as grouped bars."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from benchmarks.report import tflops
from benchmarks.suite import FORWARD, TRAINING, Result

# Ours in warm colours, peers in cool ones and greys; all distinct to colour-blind readers.
COLORS = {
    "fmha": "#d55e00",
    "cutlass": "#d55e00",
    "triton": "#e69f00",
    "FA3": "#0072b2",
    "FA4": "#332288",
    "mem-eff": "#555555",
    "cuDNN": "#56b4e9",
    "FA2": "#999999",
    "Flex": "#009e73",
}


def draw(results: Sequence[Result], contenders: Sequence[str], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [result for result in results if result.flops]
    drawn = [name for name in contenders if any(tflops(row, name, FORWARD) for row in rows)]
    if not drawn:
        raise ValueError(f"There is no throughput to plot for {', '.join(contenders)}.")
    passes = [name for name in (FORWARD, TRAINING) if any(tflops(r, drawn[0], name) for r in rows)]
    figure = Figure(
        figsize=(max(0.62 * len(rows) + 1, 7), 3 * len(passes) + 1.3), layout="constrained"
    )
    panels = figure.subplots(len(passes), sharex=True, squeeze=False)[:, 0]
    width = 0.84 / len(drawn)
    for panel, name in zip(panels, passes, strict=True):
        for index, contender in enumerate(drawn):
            offset = (index - (len(drawn) - 1) / 2) * width
            panel.bar(
                [place + offset for place in range(len(rows))],
                [tflops(row, contender, name) or 0 for row in rows],
                width,
                label=contender if contender not in ("cutlass", "triton") else f"fmha {contender}",
                color=COLORS.get(contender),
            )
        panel.set_ylabel(f"{name}, TFLOP/s")
        panel.set_xlim(-0.6, len(rows) - 0.4)
        panel.set_axisbelow(True)
        panel.grid(axis="y", color="#e4e4e4")
        panel.spines[["top", "right"]].set_visible(False)
    labels = [row.row for row in rows]
    panels[-1].set_xticks(range(len(rows)), labels, rotation=35, ha="right", rotation_mode="anchor")
    panels[0].legend(ncols=len(drawn), frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    figure.suptitle(title)
    figure.savefig(path, dpi=130)
