"""Settles the cells of a mask function without evaluating their entries.

Whatever depends on the query alone, or on the key alone, is computed exactly, and gives each cell a
least and a greatest value. Interval arithmetic carries those to the result.
"""

import functools
from collections.abc import Sequence

import torch

from fmha._expressions.evaluate import Evaluation
from fmha._expressions.graph import BOOL, FLOAT, OPERATIONS, Expression, Node, pruned
from fmha._spec.mask import CELL
from fmha._tiles.format import cells_in
from fmha._tiles.pool import flags

Tensor = torch.Tensor
# The least and the greatest value in each cell, or None if nothing is known.
Interval = tuple[Tensor, Tensor] | None
_SLAB = 2**17  # Cells that are settled together.
_LIMIT = 2**31  # The function's own integers may have 32 bits, and then wrap around from here on.


def settled_cells(
    expression: Expression, captured: Sequence[Tensor], shape: Sequence[int], device: torch.device
) -> Tensor | None:
    """`Rule.cells` for ``shape = (B, H, M, N)``. None if integers get too large to be sure.

    Raises `IndexError` if the function is known to index outside a tensor, or to divide by 0.
    """
    nodes, (*leading, queries, keys) = expression.nodes, shape
    indices = [
        torch.arange(size, device=device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(shape)
    ]
    is_exact, exact = _exactly_known(nodes), {}
    largest = [indices[0].new_zeros(())]
    for number in filter(is_exact.__getitem__, range(len(nodes))):
        own = Evaluation(Expression(pruned(nodes, [number])[0]), captured, indices)
        exact[number] = _by_cell(own.value()[(None,) * (4 - own.value().ndim)].long())
        largest += [x.abs().max() for x in exact[number]]
        if (faults := own.faults()) is not None and faults.any():
            raise IndexError

    cells = torch.empty(
        (*leading, cells_in(queries), cells_in(keys)), dtype=torch.uint8, device=device
    )
    step = max(_SLAB // cells[..., 0, :].numel(), 1)
    for first in range(0, cells.shape[2], step):
        found: list[Interval] = []
        for number, node in enumerate(nodes):
            if number in exact:
                low, high = (
                    x[:, :, first : first + step] if x.shape[2] > 1 else x for x in exact[number]
                )
                found.append((low, high))
                continue
            interval = _interval(node, [found[i] for i in node.args], captured)
            if node.kind == BOOL:
                interval = interval or (indices[0].new_zeros(()), indices[0].new_ones(()))
            elif interval is not None:
                largest += [-interval[0].min(), interval[1].max()]
            found.append(interval)
        assert found[-1] is not None
        cells[:, :, first : first + step] = flags(found[-1][1] != 0, found[-1][0] == 0)
    return cells if torch.stack(largest).max() < _LIMIT else None


def _exactly_known(nodes: Sequence[Node]) -> list[bool]:
    """Those that need one side only, and no float, which the function may round in its own way."""
    sides: list[set[str]] = []
    for node in nodes:
        is_plain = node.kind != FLOAT and not node.op.startswith("aten.")
        own = {node.op} & {"query", "key"} if is_plain else {"query", "key"}
        sides.append(own.union(*(sides[i] for i in node.args)))
    return [len(x) < 2 for x in sides]


def _by_cell(x: Tensor) -> tuple[Tensor, Tensor]:
    axis = 2 if x.shape[2] > 1 else 3
    size = x.shape[axis]
    filled = torch.arange(cells_in(size) * CELL, device=x.device).clamp_(max=size - 1)
    low, high = x.index_select(axis, filled).unflatten(axis, (-1, CELL)).aminmax(dim=axis + 1)
    return low, high


def _interval(node: Node, args: Sequence[Interval], captured: Sequence[Tensor]) -> Interval:
    known = [x for x in args if x is not None]
    if node.kind == FLOAT or len(known) < len(args):
        return None
    if node.op == "load":
        return _loaded(captured[node.value], known)
    if node.op not in OPERATIONS:
        return None
    (low, high), (other_low, other_high) = known[0], known[-1]
    match node.op:
        case "cast":
            return low, high
        case "add":
            return low + other_low, high + other_high
        case "sub":
            return low - other_high, high - other_low
        case "neg":
            return -high, -low
        case "abs":
            return torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high)
        case "mul":
            return _hull([x * y for x in known[0] for y in known[1]])
        case "minimum" | "and" if node.op == "minimum" or node.kind == BOOL:
            return low.minimum(other_low), high.minimum(other_high)
        case "maximum" | "or" if node.op == "maximum" or node.kind == BOOL:
            return low.maximum(other_low), high.maximum(other_high)
        case "not" if node.kind == BOOL:
            return 1 - high, 1 - low
        case "lt":
            return (high < other_low).long(), (low < other_high).long()
        case "le":
            return (high <= other_low).long(), (low <= other_high).long()
        case "eq" | "ne" | "xor" if node.kind == BOOL:
            must = (low == other_high) & (high == other_low)
            may = (low <= other_high) & (other_low <= high)
            return (must.long(), may.long()) if node.op == "eq" else ((~may).long(), (~must).long())
        case "where":
            (yes_low, yes_high), can, must = known[1], high != 0, low != 0
            lows = yes_low.where(can, other_low), yes_low.where(must, other_low)
            return _hull([*lows, yes_high.where(can, other_high), yes_high.where(must, other_high)])
        case "floor_divide" | "remainder" if other_low.min() > 0:
            first, last = _hull([x // y for x in known[0] for y in known[1]])
            if node.op == "floor_divide":
                return first, last
            is_steady = (first == last) & (other_low == other_high)
            return (low % other_low) * is_steady, (high % other_low).where(
                is_steady, other_high - 1
            )
    return None


def _hull(values: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return functools.reduce(torch.minimum, values), functools.reduce(torch.maximum, values)


def _loaded(table: Tensor, indices: Sequence[tuple[Tensor, Tensor]]) -> Interval:
    """Exact for a cell that reads one entry, as most do of a table of blocks."""
    if table.dtype != torch.bool:
        return None
    pairs = list(zip(indices, table.shape, strict=True))
    is_one = [(low == high) & (low >= 0) & (low < size) for (low, high), size in pairs]
    is_known = functools.reduce(torch.logical_and, is_one)
    entry = table[tuple(low.clamp(0, size - 1) for (low, _), size in pairs)]
    return (entry & is_known).long(), (entry | ~is_known).long()
