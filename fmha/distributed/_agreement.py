"""Makes a fault on one rank an error on all of them, before any tensor is sent.

Ranks that disagreed about a call would wait for messages that never come, or misread those that do.
"""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from fmha.distributed._link import Link

_T = TypeVar("_T")
NUMBERS = 3  # Every statement has this many, so that even different calls can be compared.
_WORD_BYTES = 7  # So that a word is a positive int64.
_REPORT_WORDS = 512
_FAILED = -1


class Statement(NamedTuple):
    facts: Mapping[str, object]  # These must be the same on every rank.
    numbers: Sequence[int] = ()  # These may differ, and every rank learns them all.


def agree(link: Link, check: Callable[[], tuple[_T, Statement]]) -> tuple[_T, list[list[int]]]:
    """Runs `check` on every rank. Returns its result and, for each number, every rank's value."""
    gather = link.gather_words
    try:
        result, (facts, numbers) = check()
    except Exception as error:
        gather([_FAILED] + [0] * NUMBERS)
        _gather_reports(gather, {"error": f"{type(error).__name__}: {error}"[:500]})
        raise
    texts = {name: str(value) for name, value in facts.items()}
    padded = [*numbers] + [0] * (NUMBERS - len(numbers))
    digests, *columns = zip(*gather([_digest(repr(texts)), *padded]), strict=True)
    if len(set(digests)) > 1:
        reports = _gather_reports(gather, {name: _brief(text) for name, text in texts.items()})
        raise ValueError(_explain(reports))
    return result, [list(column) for column in columns[: len(numbers)]]


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=_WORD_BYTES).digest(), "big")


def _brief(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:100]}... (hash {_digest(text):x})"


def _gather_reports(
    gather: Callable[[Sequence[int]], list[list[int]]], report: Mapping[str, str]
) -> list[dict[str, str]]:
    encoded = json.dumps(report).encode().ljust(_REPORT_WORDS * _WORD_BYTES)
    words = [
        int.from_bytes(encoded[index * _WORD_BYTES :][:_WORD_BYTES], "big")
        for index in range(_REPORT_WORDS)
    ]
    return [
        json.loads(b"".join(word.to_bytes(_WORD_BYTES, "big") for word in each))
        for each in gather(words)
    ]


def _explain(reports: Sequence[Mapping[str, str]]) -> str:
    for rank, report in enumerate(reports):
        if "error" in report:
            return f"Rank {rank} of the group refused this call. {report['error']}"
    first = reports[0]
    rank, other = next((rank, other) for rank, other in enumerate(reports) if other != first)
    differences = [
        f"\n  {name}: {first[name]} on rank 0, {other[name]} on rank {rank}"
        for name in first
        if other.get(name, first[name]) != first[name]
    ]
    return (
        "The ranks of the group disagree. Each must make the same calls in the same order, with "
        "the same mask and options, on its own shard." + "".join(differences)
    )
