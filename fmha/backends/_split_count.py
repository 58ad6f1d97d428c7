"""Ops that cut every sequence into a stated number of pieces: what `get_operator` returns."""

import functools
from typing import Any

MAX_SPLITS = 1024


def split_count_faults(name: str, count: object) -> list[str]:
    if count is None or (isinstance(count, int) and 1 <= count <= MAX_SPLITS):
        return []
    return [f"{name} is {count!r}; needs an integer from 1 to {MAX_SPLITS}, or None"]


def with_splits(op: Any, splitk: int | None, **attributes: Any) -> Any:
    if faults := split_count_faults("splitk", splitk):
        raise ValueError(f"{faults[0]}.")
    return _subclass(op, splitk, tuple(attributes.items()))


@functools.cache
def _subclass(base: Any, splits: int | None, attributes: tuple[tuple[str, Any], ...]) -> Any:
    name = base.NAME if splits is None else f"{base.NAME.rstrip('F0123456789')}{splits}"
    members = {"__module__": base.__module__, "NAME": name, "SPLIT_K": splits, **dict(attributes)}
    return type(base)(f"FwOp_S{splits}", (base,), members)
