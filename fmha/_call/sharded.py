"""DTensors: each rank attends to its own batch entries and heads, and nothing is sent for that.

The query's placements decide. Any other tensor is brought to match them, and a plain one counts as
replicated. Dynamo traces this module.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fmha._expressions.graph import INT, Graph
from fmha._spec.dropout import draw_seed
from fmha._spec.functions import is_captured
from fmha._spec.mask import LAYOUT_TENSORS, SCORE_TENSORS
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.scores import MODIFIERS

Tensor = torch.Tensor


def is_sharded(x: object) -> bool:
    """By its name: importing the class takes a second."""
    return type(x).__name__ == "DTensor"


def by_head(tensors: Tensors, keys_after: object) -> Tensors:
    """The tensors that `locally` takes: a modifier has the query's axes of heads."""
    heads = tensors["q"].shape[2:-1] or (1,)
    shaped = {
        name: x.reshape((-1, *heads) if MODIFIERS[name].by_sequence else heads)
        for name, x in tensors.items()
        if name in MODIFIERS
    }
    return tensors | shaped | ({"keys_after": keys_after} if isinstance(keys_after, Tensor) else {})


def locally(
    run: Callable[[Request, Tensors], Sequence[Tensor]],
    request: Request,
    tensors: Tensors,
    results: dict[str, tuple[int, ...]],
) -> list[Tensor]:
    """Calls `run` on this rank's part of a checked call. `results` has their names and shapes."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    query, given = tensors["q"], {name: x for name, x in tensors.items() if is_sharded(x)}
    mesh = _common_mesh(given)
    whole = [Replicate()] * mesh.ndim
    # The axis of the query that each dimension of the mesh divides. Any other is gathered.
    axes = [
        x.dim if type(x) is Shard and x.dim not in (1, query.ndim - 1) else None
        for x in getattr(query, "placements", whole)
    ]
    axes = [None if axis is None or query.shape[axis] == 1 else axis for axis in axes]

    def placements(name: str, shape: Sequence[int], if_broadcast: Any) -> list[Any]:
        found = [_axis_of(name, shape, axis) for axis in axes]
        return [
            Replicate() if axis is None else if_broadcast if own is None else Shard(own)
            for axis, own in zip(axes, found, strict=True)
        ]

    local: Tensors = {}
    for name, x in tensors.items():
        if name in given or any(each.is_shard() for each in placements(name, x.shape, whole[0])):
            x = x if name in given else DTensor.from_local(x, mesh, whole, run_check=False)
            x = x.redistribute(mesh, placements(name, x.shape, whole[0]))
        elif x.requires_grad:  # Its gradient is summed over the ranks.
            x = DTensor.from_local(x, mesh, whole, run_check=False)
        if is_sharded(x):
            x = x.to_local(grad_placements=placements(name, x.shape, Partial()))
        local[name] = x
    if "score_mod" in dict(request.numbers):
        request = _with_whole_indices(
            request, query.shape, mesh, placements("q", query.shape, whole[0])
        )
    if request.p > 0:  # Ranks that hold copies draw alike, and the others apart.
        shard = 0
        for dim, axis in enumerate(axes):
            shard = shard if axis is None else shard * mesh.size(dim) + mesh.get_local_rank(dim)
        local["seed"] = draw_seed(query.device) ^ shard
    return [
        DTensor.from_local(
            x.contiguous(),
            mesh,
            placements(name, shape, Partial()),
            run_check=False,
            shape=torch.Size(shape),
            stride=torch.empty(shape, device="meta").stride(),
        )
        for x, (name, shape) in zip(run(request, local), results.items(), strict=True)
    ]


def _with_whole_indices(request: Request, shape: torch.Size, mesh: Any, placements: Any) -> Request:
    """A score function counts the batch and the heads of all ranks."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    numbers = dict(request.numbers)
    if callable(numbers["score_mod"]):  # Dynamo then falls back to eager mode.
        raise NotImplementedError("score_mod on DTensors cannot be compiled; use to_local().")
    own, first = compute_local_shape_and_global_offset(shape, mesh, placements)
    graph = Graph()
    batch, head = graph.add("batch", INT), graph.add("head", INT)

    def apply(op: str, x: int, number: int) -> int:
        return graph.apply(op, x, graph.constant(number, INT))

    if len(shape) == 5 and own[3] != shape[3]:
        group = apply("mul", apply("floor_divide", head, max(own[3], 1)), shape[3])
        head = graph.apply("add", group, apply("remainder", head, max(own[3], 1)))
    first_head = first[2] * shape[3] + first[3] if len(shape) == 5 else sum(first[2:-1])
    inputs = {"batch": apply("add", batch, first[0]), "head": apply("add", head, first_head)}
    numbers["score_mod"] = graph.expression(graph.include(numbers["score_mod"], inputs))
    return request._replace(numbers=tuple(numbers.items()))


def _common_mesh(given: dict[str, Any]) -> Any:
    (first, mesh), *others = ((name, x.device_mesh) for name, x in given.items())
    for name, other in others:
        if other != mesh:
            raise ValueError(
                f"{first} is a DTensor on {mesh}, but {name} is on {other}; put them on one mesh."
            )
    return mesh


def _axis_of(name: str, shape: Sequence[int], axis: int | None) -> int | None:
    """The axis of a tensor that goes with this one of the query. None where it is broadcast."""
    is_whole = name in LAYOUT_TENSORS or is_captured(name)
    if axis is None or is_whole or (name == "keys_after" and axis > 0):
        return None
    if name in MODIFIERS and not MODIFIERS[name].by_sequence:
        own = axis - 2
    elif name in MODIFIERS or name in SCORE_TENSORS or name == "lse":
        own = max(axis - 1, 0)
    else:
        own = axis
    return own if 0 <= own < len(shape) and shape[own] > 1 else None
