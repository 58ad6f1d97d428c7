"""The public class."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from fmha._ops.base import AttentionOp, FwOpType
from fmha._spec.scores import MODIFIERS, Scores
from fmha.attn_bias._base import Bias
from fmha.attn_bias._positions import as_integer
from fmha.distributed import _allgather, _ring, _ulysses, _validation
from fmha.distributed._agreement import Statement, agree
from fmha.distributed._call import RankCall, Strategy, Tensor, check_ops
from fmha.distributed._gather import Unshard
from fmha.distributed._link import Link
from fmha.distributed._orders import History
from fmha.distributed._pattern import NO_MASK, Pattern, pattern_of
from fmha.distributed._repeats import select_rows
from fmha.distributed._sharding import Shard, positions

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh
    from typing_extensions import Unpack

# Tiles often number a power of two. On 128 multiprocessors or fewer, their backward is much slower.
SPARE_MULTIPROCESSORS = 3
_STRATEGIES: dict[str, Strategy] = {"ring": _ring, "allgather": _allgather, "ulysses": _ulysses}


class ContextParallel:
    """Divides a sequence among the ranks of a group, and attends over the whole of it.

    Every method takes the mask of the whole sequence. `attention`, its backward and `unshard` are
    collective: each rank of the group must call them, in the same order.

    Args:
        group: A process group, or one dimension of a `DeviceMesh`. By default, all ranks.
        strategy: "ring" fetches one rank's keys at a time, while it computes. "allgather" fetches
            them all at once. "ulysses" gives each rank the whole sequence for some of the heads.
        spare_multiprocessors: How many of a GPU's the ring's kernels leave to NCCL's while an
            exchange is in flight. Without any, a transfer could start only after the compute.
    """

    def __init__(
        self,
        group: ProcessGroup | DeviceMesh | None = None,
        strategy: str = "ring",
        *,
        spare_multiprocessors: int = SPARE_MULTIPROCESSORS,
    ) -> None:
        if not isinstance(strategy, str) or strategy not in _STRATEGIES:
            raise ValueError(f"strategy is {strategy!r}; it must be one of {list(_STRATEGIES)}.")
        self._spare = as_integer("spare_multiprocessors", spare_multiprocessors, 0)
        self._link = Link(_validation.process_group(group))
        self._strategy_name = strategy
        self._history = History(self._link, self._strategy.divide)

    @property
    def group(self) -> ProcessGroup:
        return self._link.group

    @property
    def strategy(self) -> str:
        return self._strategy_name

    @property
    def _strategy(self) -> Strategy:
        return _STRATEGIES[self._strategy_name]

    def __repr__(self) -> str:
        return f"ContextParallel(rank {self._link.rank} of {self._link.size}, {self.strategy!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> ContextParallel:
        """A process group cannot be copied, so copies of a model share this object."""
        return self

    def shard(self, x: Tensor, attn_bias: Bias = None, *, dim: int | None = None) -> Tensor:
        """This rank's tokens of `x`, which is the same on every rank. Sends nothing.

        Which tokens those are depends on the strategy and on the mask's documents, but not on
        whether the mask is causal or has a window. Shards differ in length by at most one.

        Args:
            x: Of any dtype: token ids, labels, positions, activations.
            attn_bias: The mask that `attention` will get.
            dim: The axis of the tokens. By default 1, or 0 for a tensor of rank 1.
        """
        axis, pattern = _validation.sequence_axis(x, dim), pattern_of(attn_bias)
        length = x.shape[axis]
        pattern.check_length(f"x (axis {axis} of {list(x.shape)})", length)
        shard = self._shards(pattern, length)[self._link.rank]
        self._history.add(length, shard)
        return select_rows(x, axis, positions(shard, x.device))

    def unshard(self, x: Tensor, attn_bias: Bias = None, *, dim: int | None = None) -> Tensor:
        """The inverse of `shard`: the whole tensor, on every rank.

        Its backward sends nothing. It takes this rank's rows of the gradient, which is right when
        every rank computes the same loss from the result.
        """
        if torch.compiler.is_compiling():
            return _eagerly(self.unshard, x, attn_bias, dim=dim)

        def check() -> tuple[tuple[int, Pattern], Statement]:
            axis, pattern = _validation.sequence_axis(x, dim), pattern_of(attn_bias)
            self._history.check(pattern.documents, x.shape[axis])
            facts = self._facts("unshard", pattern) | {"x": _describe(x, axis)}
            return (axis, pattern), Statement(facts, [x.shape[axis]])

        (axis, pattern), (rows,) = agree(self._link, check)
        shards = self._shards(pattern, _validation.whole_length("x", rows, pattern))
        return Unshard.apply(x.movedim(axis, 0), self._link, shards).movedim(0, axis).contiguous()

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_bias: Bias = None,
        p: float = 0.0,
        scale: float | None = None,
        *,
        op: AttentionOp | FwOpType | str | None = None,
        output_dtype: torch.dtype | None = None,
        **scores: Unpack[Scores],
    ) -> Tensor:
        """This rank's rows of `fmha.memory_efficient_attention` over the whole sequence.

        The query, key and value are this rank's shards. `attn_bias` is None, a causal or window
        mask, packed documents, or a `KeyRangeMask`, alone or in a `MaskedBias` over one of those.
        The gradient of `sinks` is this rank's share, as that of any other parameter is.

        Raises:
            ValueError: On every rank, before any tensor is sent, if one rank's arguments are
                wrong or the ranks disagree.
        """
        if torch.compiler.is_compiling():
            keywords = {"op": op, "output_dtype": output_dtype, **scores}
            return _eagerly(self.attention, query, key, value, attn_bias, p, scale, **keywords)
        link, strategy = self._link, self._strategy

        def check() -> tuple[RankCall, Statement]:
            options = attn_bias, p, scale, op, output_dtype
            call = _validation.check_call((query, key, value), *options, link.size, **scores)
            if strategy is _ulysses:
                _ulysses.check(call, link.size)
            self._history.check(call.pattern.documents, query.shape[1])
            is_forced = bool(op or call.request.overrides)
            facts = self._facts("attention", call.pattern) | _facts_of(call)
            return call, Statement(facts, [query.shape[1], key.shape[1], is_forced])

        call, (query_rows, key_rows, forced) = agree(link, check)
        queries = _validation.whole_length("query", query_rows, call.pattern)
        keys = _validation.whole_length("key", key_rows, call.pattern)
        if queries != keys and call.pattern != NO_MASK:
            raise ValueError(
                f"The ranks hold {queries} queries and {keys} keys. With a mask, context "
                "parallelism needs equally many; only attn_bias=None allows them to differ."
            )
        if call.ranges and (rows := call.ranges["range_start"].shape[3]) != queries:
            raise ValueError(
                f"The KeyRangeMask has {rows} queries, but the ranks hold {queries}. It must "
                "describe the whole sequence, not one rank's shard."
            )
        offset = keys - queries if "alibi_slopes" in call.scores else None
        call = call._replace(
            pattern=call.pattern._replace(alibi_offset=offset),
            spare_multiprocessors=self._spare * link.runs_kernels_on(query.device),
            lengths=(queries, keys),
        )

        def check_blocks() -> tuple[None, Statement]:
            check_ops(strategy.local_calls(link, call))
            return None, Statement({})

        if any(forced):  # An op may refuse a block that only some ranks have.
            agree(link, check_blocks)
        link.open(query.device)
        return strategy.attend(link, call).view(*query.shape[:-1], value.shape[-1])

    def _shards(self, pattern: Pattern, length: int) -> tuple[Shard, ...]:
        return self._strategy.divide(pattern.documents or (length,), self._link.size)

    def _facts(self, method: str, pattern: Pattern) -> dict[str, object]:
        return {"method": method, "strategy": self.strategy, "attn_bias": pattern}


def _eagerly(method: Any, *arguments: Any, **keywords: Any) -> Tensor:
    """Breaks a compiled graph. As a decorator, this would import the compiler for every user."""
    return torch.compiler.disable(method)(*arguments, **keywords)


def _describe(x: Tensor, axis: int = 1) -> str:
    sizes = ("tokens" if index == axis else str(size) for index, size in enumerate(x.shape))
    return f"{x.dtype} [{', '.join(sizes)}] on {x.device.type}"


def _facts_of(call: RankCall) -> dict[str, object]:
    tensors = {"query": call.q, "key": call.k, "value": call.v, **call.scores}
    trained = [name for name, x in tensors.items() if x.requires_grad]
    request = call.request
    scores: dict[str, object] = {name: list(x.shape) for name, x in call.scores.items()}
    scores |= {name: float(x) for name, x in request.numbers}
    return {
        "query": _describe(call.q),
        "key": _describe(call.k),
        "value": _describe(call.v),
        "requires_grad": trained if request.needs_gradient else [],
        "ranges": [list(x.shape) for x in call.ranges.values()][:1],
        "p": float(request.p),
        "scale": None if request.scale is None else float(request.scale),
        **{name: scores.get(name) for name in MODIFIERS},
        "output_dtype": request.output_dtype or call.q.dtype,
    }
