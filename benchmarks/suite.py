"""What every suite shares: options in, results out.

A suite is a module with one `Suite`, listed in ``__main__``. The table, the JSON file and the plot
need nothing else from it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

FORWARD = "forward"
TRAINING = "forward+backward"
BACKWARD = "backward"  # Never timed alone: the difference of the two above.


@dataclass(frozen=True)
class Options:
    contenders: Sequence[str]  # A suite ignores those that it does not know.
    passes: Sequence[str]
    repeats: int
    deterministic: bool
    yardsticks: bool = False  # A row also runs the peer that one of its bars is set against.


@dataclass(frozen=True)
class Bar:
    """The speed-up wanted over the fastest of `peers` that ran."""

    speedup: float
    peers: Sequence[str]
    passes: Sequence[str] = (FORWARD, TRAINING)
    mean_speedup: float | None = None  # Wanted of the geometric mean over rows with this bar.
    training_speedup: float | None = None  # Replaces `speedup` for forward+backward.
    most_ms: float | None = None  # Of the forward. These are absolute limits, for an H100.
    most_mib: float | None = None
    most_training_ms: float | None = None

    def wanted(self, name: str) -> float:
        return (name == TRAINING and self.training_speedup) or self.speedup


@dataclass
class Figures:
    """One contender on one row. With a `failure`, there are no times."""

    times: dict[str, float] = field(default_factory=dict)  # By pass.
    peak_mib: float | None = None
    error: float | None = None
    failure: str | None = None
    wrong: bool = False  # It ran, and its result failed the check.
    bar: Bar | None = None
    bytes_read: int | None = None  # By the forward, where memory is its limit.

    def time(self, name: str) -> float | None:
        if name == BACKWARD and FORWARD in self.times and TRAINING in self.times:
            return self.times[TRAINING] - self.times[FORWARD]
        return self.times.get(name)


@dataclass
class Result:
    row: str
    description: str
    unit: str
    figures: dict[str, Figures]  # By contender.
    flops: dict[str, float] = field(default_factory=dict)  # By pass.

    def speedup(self, contender: str, peers: Sequence[str], name: str) -> tuple[float, str] | None:
        """How much faster `contender` is than the fastest of `peers`, and which peer that is."""
        own = self.figures[contender].time(name)
        times = {peer: self.figures[peer].time(name) for peer in peers if peer in self.figures}
        timed = [(time, peer) for peer, time in times.items() if time is not None]
        if own is None or not timed:
            return None
        best, peer = min(timed)
        return best / own, peer

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Result:
        figures = {
            name: Figures(**{**entry, "bar": entry["bar"] and Bar(**entry["bar"])})
            for name, entry in data["figures"].items()
        }
        return cls(**{**data, "figures": figures})


@dataclass(frozen=True)
class Suite:
    name: str
    rows: Sequence[str]
    measure: Callable[[str, Options], Result]
    needs_gpu: bool = True


def describe_failure(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
