"""Results as a Markdown table, for the manual."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from benchmarks.suite import FORWARD, TRAINING, Result


def _times(result: Result, contender: str) -> str:
    figures = result.figures.get(contender)
    if figures is None or not figures.times:
        return "-"
    digits = {FORWARD: 3, TRAINING: 2} if result.unit == "ms" else {FORWARD: 0, TRAINING: 0}
    return " / ".join(f"{time:.{digits[name]}f}" for name, time in figures.times.items())


def _speedups(result: Result, contender: str) -> str:
    figures = result.figures.get(contender)
    if figures is None or figures.bar is None:
        return "-"
    found = [result.speedup(contender, figures.bar.peers, name) for name in figures.bar.passes]
    return " / ".join(f"{each[0]:.2f}x" for each in found if each) or "-"


def table_lines(results: Sequence[Result], contenders: Sequence[str]) -> Iterator[str]:
    """Times by contender, then the first one's speed-up over the peers that its bar names."""
    yield f"| Row | Shape | {' | '.join(contenders)} | Speed-up of {contenders[0]} |"
    yield "|---" * (len(contenders) + 3) + "|"
    for result in results:
        times = [_times(result, name) for name in contenders]
        cells = [f"`{result.row}`", result.description, *times, _speedups(result, contenders[0])]
        yield f"| {' | '.join(cells)} |"
