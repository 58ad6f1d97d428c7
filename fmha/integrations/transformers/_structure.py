"""A mask as fmha's classes describe it, inside what a model takes for a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import is_tracing

from fmha import attn_bias
from fmha._spec.memory import is_intercepted
from fmha.attn_bias import AttentionBias, BlockDiagonalMask, KeyRangeMask, MaskedBias, TileMask
from fmha.attn_bias._positions import is_capturing

Tensor = torch.Tensor


@dataclass
class Structure:
    """A key is visible where `band` and `keys` both allow it. The rest are faster forms of that."""

    band: AttentionBias | None = None
    # A class is for the scores [B, G, H, M, N], and a tensor for [B, heads, M, N].
    keys: KeyRangeMask | TileMask | Tensor | None = None
    documents: BlockDiagonalMask | None = None  # For the batch's entries laid end to end.
    spans: Sequence[tuple[int, int]] | None = None  # The keys of each entry's only query.
    is_padded: bool | Tensor = False  # A tensor where the padding could not be read.
    _caches: dict[int, AttentionBias] = field(default_factory=dict, init=False)
    _narrowed: tuple[Sequence[Tensor], Structure | None] = field(default=((), None), init=False)

    def remember(self, narrowed: Structure, *sources: Tensor) -> Structure:
        """Keeps what one layer made of `sources`, so that the others need not read them again."""
        if not is_tracing(sources[0]):
            self._narrowed = sources, None if narrowed is self else narrowed
        return narrowed

    def recalled(self, *sources: Tensor) -> Structure | None:
        if is_intercepted() or is_capturing(sources[0].device):
            return None
        known, narrowed = self._narrowed
        return narrowed or self if list(map(id, known)) == list(map(id, sources)) else None

    def cache_bias(self, groups: int, keys: int, device: torch.device) -> AttentionBias:
        """`spans`, for a ``[B, groups, keys, K]`` cache whose first three axes are merged."""
        assert self.spans is not None
        if groups not in self._caches:
            spans = [span for span in self.spans for _ in range(groups)]
            starts = [index * keys + start for index, (start, _) in enumerate(spans)]
            self._caches[groups] = attn_bias.BlockDiagonalGappyKeysMask.from_seqlens(
                [1] * len(spans),
                [*starts, len(spans) * keys],
                [end - start for start, end in spans],
                device=device,
            )
        return self._caches[groups]

    def to(self, device: torch.device) -> Structure:
        keys, documents = (None if x is None else x.to(device) for x in (self.keys, self.documents))
        padded = self.is_padded
        is_padded = padded if isinstance(padded, bool) else padded.to(device)
        return replace(self, keys=keys, documents=documents, is_padded=is_padded)  # type: ignore[arg-type]


class StructuredMask(Tensor):
    """Stands for the additive ``[B, 1, M, N]`` mask of the eager implementation, and stores none.

    Some models slice their mask, add to it or attend by themselves. They get the dense tensor,
    made at that moment.
    """

    structure: Structure
    sizes: tuple[int, int, int]  # Batch, queries and keys: `shape` is slow on a subclass.

    @staticmethod
    def of(
        structure: Structure, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
    ) -> StructuredMask:
        # NaN, so that code which reads the memory behind our back cannot go unnoticed.
        nothing = torch.full((), torch.nan, dtype=dtype, device=device).expand(*shape)
        mask = nothing.as_subclass(StructuredMask)
        mask.structure, mask.sizes = structure, (shape[0], shape[2], shape[3])
        return mask

    def dense(self) -> Tensor:
        mask = self.structure.keys
        mask = mask.unsqueeze(1) if isinstance(mask, Tensor) else mask
        bias = MaskedBias(mask, base=self.structure.band)
        batch, _, queries, keys = self.shape
        additive = bias.materialize((batch, 1, 1, queries, keys), self.dtype, self.device)[:, 0]
        return additive.clamp(min=torch.finfo(self.dtype).min)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.__name__ in _METADATA or (func.__name__ == "__get__" and func not in _VIEWS):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is Tensor.contiguous or func is Tensor.detach:
            return args[0]
        if func is Tensor.to and isinstance(mask := args[0], StructuredMask):
            probe = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args[1:], **kwargs)
            if probe.is_floating_point():
                moved = mask.structure.to(probe.device)
                return cls.of(moved, mask.shape, probe.dtype, probe.device)
        if _is_in_place(func.__name__) and args and isinstance(args[0], StructuredMask):
            raise NotImplementedError(
                f"This model changes its attention mask in place ({func.__name__}), which "
                'attn_implementation="fmha" cannot follow. Load it with "sdpa".'
            )
        args, kwargs = tree_map_only(StructuredMask, StructuredMask.dense, (args, kwargs))
        return func(*args, **kwargs)


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


# Questions about the tensor, not its values. torch.compile asks many of them.
_METADATA = {
    *("__set__", "__len__", "__hash__", "size", "dim", "numel", "stride", "storage_offset"),
    *("is_floating_point", "is_contiguous", "is_inference", "is_conj", "is_neg", "_is_view"),
    *("untyped_storage", "element_size", "get_device"),
}
_VIEWS = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "data", "real")}
