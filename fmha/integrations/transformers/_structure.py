"""A mask as fmha's classes describe it, inside what a model takes for a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from fmha import attn_bias
from fmha._spec.memory import is_intercepted
from fmha.attn_bias import AttentionBias, BlockDiagonalMask, KeyRangeMask, MaskedBias, TileMask
from fmha.attn_bias._positions import is_capturing

Tensor = torch.Tensor


def is_tracing(x: Tensor) -> bool:
    """Whether the values of `x` cannot be read, or would hold for this call alone."""
    return (
        masking_utils.is_tracing(x)
        or x.is_meta
        or torch._C._are_functorch_transforms_active()
        or get_proxy_mode() is not None
    )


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

    def additive(self, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
        """The ``[B, 1, M, N]`` mask of the eager implementation."""
        mask = self.keys.unsqueeze(1) if isinstance(self.keys, Tensor) else self.keys
        scores = shape[0], 1, 1, *shape[2:]
        added = MaskedBias(mask, base=self.band).materialize(scores, dtype, device)[:, 0]
        return added.clamp(min=torch.finfo(dtype).min)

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
    ) -> Tensor:
        is_lasting = not is_intercepted() and not is_capturing(device := torch.device(device))
        nothing = (_kept_nan if is_lasting else _nan)(dtype, device).expand(*shape)
        mask: Any
        if torch.compiler.is_dynamo_compiling() or type(nothing) is Tensor:
            mask = nothing.as_subclass(StructuredMask)
        else:  # A tracer's tensors have a class already. Its graph drops the values if unused.
            mask = structure.additive(shape, dtype, device)
            mask.version = mask._version
        mask.structure, mask.sizes = structure, (shape[0], shape[2], shape[3])
        return mask

    def dense(self) -> Tensor:
        return self.structure.additive(self.shape, self.dtype, self.device)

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


def _nan(dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """So that code which reads a mask's memory behind our back cannot go unnoticed."""
    return torch.full((), torch.nan, dtype=dtype, device=device)


# It saves a launch in each step. Checkpointing could not save a tensor from inference mode.
_kept_nan = functools.cache(torch.inference_mode(False)(_nan))


def has_structure(mask: Any) -> bool:
    """Whether `mask` comes from `StructuredMask.of`, and is as it was made."""
    if isinstance(mask, StructuredMask):
        return True
    is_traced = mask is not None and not torch.compiler.is_dynamo_compiling()
    return is_traced and hasattr(mask, "structure") and mask.version == mask._version


def _is_in_place(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


# Questions about the tensor, not its values. torch.compile asks many of them.
_METADATA = {
    *("__set__", "__len__", "__hash__", "size", "dim", "numel", "stride", "storage_offset"),
    *("is_floating_point", "is_contiguous", "is_inference", "is_conj", "is_neg", "_is_view"),
    *("untyped_storage", "element_size", "get_device"),
}
_VIEWS = {getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "data", "real")}
