"""A model of the causal ring on many GPUs, from the times of the `ring` suite on one.

Nothing that this prints has been measured across GPUs.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks import report, ring
from benchmarks.suite import FORWARD, TRAINING, Result

_GPUS = (8, 64, 512)
_GPUS_IN_A_NODE = 8


def rank_ms(forward: float, backward: float, transfer: float, gpus: int) -> float:
    """Forward plus backward, from the times of one step and of sending one shard's K and V.

    A step ends when its compute and the next step's transfers have. The backward also returns dK
    and dV, and nothing hides the last of those.
    """
    overlapped = max(forward, transfer) + max(backward, 2 * transfer)
    return forward + backward + (gpus - 1) * overlapped + transfer


def table(results: Mapping[str, Result], within: float, between: float) -> Iterator[str]:
    """The ideal divides the speed of the longest measured call evenly among the GPUs."""
    longest = max(results, key=lambda row: ring.ROWS[row][1].queries)
    one_call = results[longest].figures[ring.ONE_CALL].times[TRAINING]
    yield "| Shard | GPUs | Tokens | Forward step | Transfer | Forward+backward | Of ideal |"
    yield "|---|---|---|---|---|---|---|"
    for row, result in results.items():
        ranks, shape = ring.ROWS[row]
        times, shard = result.figures[ring.SLOWEST].times, shape.queries // ranks
        forward, backward = times[FORWARD] / ranks, (times[TRAINING] - times[FORWARD]) / ranks
        elements = shape.batch * shard * shape.kv_heads * (shape.size + shape.value_size)
        for gpus in _GPUS:
            speed = within if gpus <= _GPUS_IN_A_NODE else between
            transfer = elements * shape.dtype.itemsize / (speed * 1e6)
            total = rank_ms(forward, backward, transfer, gpus)
            ideal = one_call * (shard * gpus / ring.ROWS[longest][1].queries) ** 2 / gpus
            yield (
                f"| {shard:,} | {gpus} | {shard * gpus:,} | {forward:.2f} ms | {transfer:.2f} ms "
                f"| {total:,.0f} ms | {ideal / total:.0%} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    add = parser.add_argument
    add("json", type=Path, help="written by: python -m benchmarks --rows ring")
    add("--within", type=float, default=450, help="GB/s each way in a node (default: 450)")
    add("--between", type=float, default=50, help="GB/s each way across nodes (default: 50)")
    args = parser.parse_args()
    if min(args.within, args.between) <= 0:
        parser.error(f"link speeds are {args.within} and {args.between}; they must be positive")
    try:
        timed = [x for x in report.load(args.json)[1] if ring.SLOWEST in x.figures]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    results = {x.row: x for x in timed if TRAINING in x.figures[ring.SLOWEST].times}
    if not results:
        parser.error(f"{args.json} lacks the ring's times; run: python -m benchmarks --rows ring")
    print(*table(results, args.within, args.between), sep="\n")


if __name__ == "__main__":
    main()
