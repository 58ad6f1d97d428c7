"""`Inputs`, which validates a call, and the other types of xFormers' `apply`."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from typing_extensions import Self

from fmha._spec import float8, formats, scalars, validation, widening
from fmha._spec.float8 import ALL_SCALES, SCALE_TENSORS, Precision, Scale
from fmha._spec.formats import SCALE_SHIFT_TENSORS, ScaleShift
from fmha._spec.functions import ScoreFunction, ScoreMod, check_indices
from fmha._spec.geometry import Geometry, joined_pages
from fmha._spec.mask import MaskSpec
from fmha._spec.memory import resolved
from fmha._spec.problem import Problem, Tensors
from fmha._spec.scores import MODIFIERS, check_scores, scores_of
from fmha.attn_bias import LowerTriangularMaskWithTensorBias, MaskedBias, TileMask
from fmha.attn_bias._base import Bias
from fmha.attn_bias._causal_bias import without_causal_bias
from fmha.attn_bias._lowering import lower, page_size_of

_FIELDS = {"q": "query", "k": "key", "v": "value"}


@dataclass
class Inputs:
    """The arguments of one attention call. Construction checks nothing."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_bias: Bias = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False
    softcap: float | None = field(default=None, kw_only=True)
    score_mod: ScoreMod | None = field(default=None, kw_only=True)
    alibi_slopes: torch.Tensor | None = field(default=None, kw_only=True)
    sinks: torch.Tensor | None = field(default=None, kw_only=True)
    q_scale: Scale | None = field(default=None, kw_only=True)
    k_scale: Scale | None = field(default=None, kw_only=True)
    v_scale: Scale | None = field(default=None, kw_only=True)
    scale_block: int | None = field(default=None, kw_only=True)
    precision: Precision | None = field(default=None, kw_only=True)

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        if self.scale is None:
            return self.query.shape[-1] ** -0.5
        return scalars.kernel_scale(float(self.scale), self.query.dtype)

    @property
    def nbytes(self) -> int:
        """The bytes of storage behind the query, key and value."""
        return sum(x.untyped_storage().nbytes() for x in (self.query, self.key, self.value))

    def get_qkv_in_bmghk(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Rank-5 views of the query, key and value."""
        self._check_rank()
        index = (slice(None), slice(None), *[None] * (5 - self.query.ndim))
        return self.query[index], self.key[index], self.value[index]

    def normalize_bmhk(self) -> tuple[int, ...]:
        """Gives rank-3 tensors a head axis, in place. Returns the output's shape before that."""
        self._check_rank()
        out_shape = Geometry.of(self.query, self.key, self.value).out_shape
        if self.query.ndim == 3:
            self.query, self.key, self.value = (
                x.unsqueeze(2) for x in (self.query, self.key, self.value)
            )
            self.attn_bias = _with_head_axis(self.attn_bias)
            for name, x in self._score_tensors().items():
                setattr(self, name, x.reshape((-1, 1) if MODIFIERS[name].by_sequence else -1))
            for name, scale in self._given_scales().items():
                if isinstance(scale, torch.Tensor) and scale.ndim == 2:
                    setattr(self, name, scale.unsqueeze(2))
        return out_shape

    def get_output_dtype(self) -> torch.dtype:
        return formats.output_dtype_of(self.query.dtype, self.output_dtype, self.is_partial)

    def validate_inputs(self) -> None:
        """Raises `ValueError` unless the tensors, the bias and the options fit together."""
        self._lower_mask()

    def to_problem(self) -> Problem:
        """Validates the call, and gives the form that an op's `run` takes, without a seed."""
        return self._checked_problem(is_backward=False)

    def _checked_problem(self, is_backward: bool) -> Problem:
        mask = self._lower_mask()
        tensors = self.query, self.key, self.value, *self._score_tensors().values()
        is_trained = mask.needs_gradient or any(x.requires_grad for x in tensors)
        joins_pages = is_backward or (is_trained and torch.is_grad_enabled())
        return self._problem(self._geometry(joins_pages), mask)

    def _geometry(self, joins_pages: bool, per_head: bool = False) -> Geometry:
        """A call with gradients `joins_pages`: the key's gradient is as large as that copy."""
        tensors = self._tensors()
        geometry = Geometry.of_call(tensors, per_head)
        return geometry if joins_pages else geometry.in_place(tensors)

    def _join_pages(self) -> None:
        """Makes a cache with a page axis ``[1, rows, ...]``, for an op that takes no scales."""
        if self.key.shape[0] != self.query.shape[0]:
            self.key, self.value = joined_pages(self.key), joined_pages(self.value)

    def _check_rank(self) -> None:
        if not 3 <= self.query.ndim <= 5:
            raise ValueError(f"query must have rank 3, 4 or 5, not {list(self.query.shape)}.")

    def _check_arguments(self, page_size: int = 0) -> None:
        """`page_size` is for a call that has its mask only in the lowered form."""
        page_size = page_size or page_size_of(self.attn_bias)
        validation.check_tensors(self.query, self.key, self.value, page_size)
        validation.check_options(self.p, self.scale, self.output_dtype)
        block = self._float8_options().get("scale_block")
        float8.check_block(block, self.query, self.key, page_size)
        for name, scale in self._given_scales().items():
            float8.check_is_scaled(name, self.query, self.key)
            float8.check_scale(name, scale, getattr(self, _FIELDS[name[0]]), block)

    def _check_scores(self, mask: MaskSpec) -> None:
        check_scores(scores_of(self), self.query, mask.layout)
        if self.scale is not None:
            scalars.check_range(float(self.scale), self.softcap, self.query.dtype)

    def _lower_mask(self) -> MaskSpec:
        self._check_arguments()
        mask = lower(self.attn_bias, self.query, self.key)
        self._check_scores(mask)
        return mask

    def _plain(self) -> Self:
        """The same call, with only tensors that a kernel can read."""
        attn_bias = without_causal_bias(self.attn_bias, self.query, self.key)
        inputs = self
        if attn_bias is not self.attn_bias:
            inputs = copy.copy(self)
            inputs.attn_bias = attn_bias
        return resolved("", inputs)

    def _score_tensors(self) -> Tensors:
        return {name: x for name, x in scores_of(self).items() if MODIFIERS[name].is_tensor}

    def _given_scales(self) -> dict[str, Scale]:
        return {name: x for name in ALL_SCALES if (x := getattr(self, name)) is not None}

    def _float8_options(self) -> dict[str, Any]:
        given = {name: x for name in float8.OPTIONS if (x := getattr(self, name)) is not None}
        return {name: float8.checked_option(name, x) for name, x in given.items()}

    def _widened(self, names: tuple[str, ...], is_example: bool = False) -> Self:
        """For an op that reads `Inputs` and has no FP8 products; see `fmha._spec.widening`."""
        inputs, tensors, block = copy.copy(self), self._tensors(), self.scale_block or 1
        inputs.scale_block = inputs.precision = None
        for name in tensors.keys() & ALL_SCALES:
            codes = tensors[name[0]]
            scale = float8.broadcastable(tensors[name], codes.shape)
            if name[0] in names:
                setattr(inputs, _FIELDS[name[0]], widening.widen(codes, scale, block, is_example))
            is_left = name[0] not in names
            setattr(inputs, name, float8.by_row(scale, codes.shape[1], block) if is_left else None)
        return inputs

    def _tensors(self) -> Tensors:
        """By name, all but those of the bias."""
        tensors = {"q": self.query, "k": self.key, "v": self.value, **self._score_tensors()}
        if float8.is_float8(self.key):
            names = ALL_SCALES if float8.is_float8(self.query) else SCALE_TENSORS
            scales = dict.fromkeys(names, 1.0) | self._given_scales()
            tensors |= {name: float8.on_device(name, x, self.device) for name, x in scales.items()}
        return tensors

    def _problem(self, geometry: Geometry, mask: MaskSpec) -> Problem:
        tensors = self._tensors() | mask.tensors()
        lowered: Tensors = {name: geometry.lower(name, x) for name, x in tensors.items()}
        scale, dtype = self.scale_float, self.query.dtype
        fields = scores_of(self) | {
            name: lowered[name] for name in tensors.keys() & Problem._fields
        }
        fields["softcap"] = scalars.kernel_softcap(self.softcap, scale, dtype)
        if self.score_mod is not None:
            fields["score_mod"] = self._function(geometry, mask)
        if any(lowered[x].shape[1] != lowered[x[0]].shape[1] for x in lowered.keys() & ALL_SCALES):
            fields["scale_block"] = self._float8_options()["scale_block"]
        return Problem(
            mask=MaskSpec.of(mask.band, mask.layout and mask.layout.form, lowered),
            scale=scale,
            p=float(self.p),
            seed=None,
            out_dtype=formats.kernel_output_dtype(dtype, self.get_output_dtype()),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            precision=self.precision,
            **fields,
        )

    def _function(self, geometry: Geometry, mask: MaskSpec) -> ScoreFunction:
        function, (batch, queries, *_) = (
            ScoreFunction.traced(self.score_mod, self.device),
            geometry.q_shape,
        )
        counts = {"batch": batch, "query": queries, "key": geometry.key_rows}
        counts = counts if mask.layout is None else {"batch": mask.layout.num_sequences}
        check_indices(function, counts | {"head": math.prod(geometry.groups_and_heads)})
        return function


@dataclass
class InputsFp8(Inputs):
    """A call on a row-wise FP8 cache: `key` and `value` are its codes, viewed as int32."""

    k_fp8_scale_shift: torch.Tensor | None = None
    v_fp8_scale_shift: torch.Tensor | None = None

    @property
    def nbytes(self) -> int:
        words = (self.k_fp8_scale_shift, self.v_fp8_scale_shift)
        return super().nbytes + sum(x.untyped_storage().nbytes() for x in words if x is not None)

    def normalize_bmhk(self) -> tuple[int, ...]:
        if self.query.ndim == 3 and (words := self._scale_shift()):
            self.k_fp8_scale_shift, self.v_fp8_scale_shift = (x.unsqueeze(2) for x in words)
        return super().normalize_bmhk()

    def _scale_shift(self) -> ScaleShift | None:
        words: Any = (self.k_fp8_scale_shift, self.v_fp8_scale_shift)
        return None if words[0] is None and words[1] is None else words

    def _join_pages(self) -> None:
        if self.key.shape[0] != self.query.shape[0] and (words := self._scale_shift()):
            self.k_fp8_scale_shift, self.v_fp8_scale_shift = map(joined_pages, words)
        super()._join_pages()

    def _check_arguments(self, page_size: int = 0) -> None:
        super()._check_arguments(page_size)
        if words := self._scale_shift():
            formats.check_scale_shift(words, self.query, self.key, self.value)

    def _tensors(self) -> Tensors:
        words = zip(SCALE_SHIFT_TENSORS, self._scale_shift() or (), strict=False)
        return super()._tensors() | dict(words)


@dataclass
class Context:
    """What a forward op leaves for the backward op."""

    lse: torch.Tensor
    out: torch.Tensor
    op_bw: Any = None  # The one backward op that can follow, if not any.
    rng_state: Any = None
    qkv_share_storage: bool = False
    grad_lse: torch.Tensor | None = None  # Set before the backward when the LSE was used.

    def get_padded_lse(self, pad_to: int, force_pad_inf: bool = False) -> torch.Tensor:
        """The LSE, with axis 2 filled with ``+inf`` up to a multiple of `pad_to`.

        With `force_pad_inf`, padding that is already there becomes ``+inf`` too.
        """
        length = self.lse.shape[2]
        kept = min(length, self.out.shape[1]) if force_pad_inf else length
        fill = length + -length % pad_to - kept
        if not fill:
            return self.lse
        padding = [0, 0] * (self.lse.ndim - 3) + [0, fill]
        return torch.nn.functional.pad(self.lse[:, :, :kept], padding, value=torch.inf)


@dataclass
class Gradients:
    """Each is shaped as its input. `db` is set only for a bias tensor that requires grad."""

    dq: torch.Tensor
    dk: torch.Tensor
    dv: torch.Tensor
    db: torch.Tensor | None = None


def bias_needs_gradient(inputs: Inputs, mask: MaskSpec) -> bool:
    # Inside a custom operator, views do not inherit requires_grad.
    held = bias_tensor(inputs.attn_bias)
    return mask.needs_gradient or (held is not None and held.requires_grad)


def bias_tensor(attn_bias: Bias) -> torch.Tensor | None:
    """The tensor that a bias is or holds: the one to which `Gradients.db` belongs."""
    if isinstance(attn_bias, MaskedBias):
        return bias_tensor(attn_bias.base) if attn_bias.bias is None else attn_bias.bias
    if isinstance(attn_bias, LowerTriangularMaskWithTensorBias):
        return attn_bias._bias
    return attn_bias if isinstance(attn_bias, torch.Tensor) else None


def with_bias_tensor(attn_bias: Bias, tensor: torch.Tensor) -> Bias:
    """`attn_bias`, with `tensor` in place of its `bias_tensor`."""
    if isinstance(attn_bias, MaskedBias):
        if attn_bias.bias is None:
            return MaskedBias(attn_bias.mask, base=with_bias_tensor(attn_bias.base, tensor))
        return MaskedBias(attn_bias.mask, tensor, base=attn_bias.base)
    if isinstance(attn_bias, LowerTriangularMaskWithTensorBias):
        return LowerTriangularMaskWithTensorBias(tensor)
    return tensor


def _with_head_axis(part: Any) -> Any:
    """A bias, or a part of one, that fits rank-3 inputs, for the same inputs in rank 4."""
    if isinstance(part, MaskedBias):
        mask, bias, base = map(_with_head_axis, (part.mask, part.bias, part.base))
        return MaskedBias(mask, bias, base=base)
    if isinstance(part, TileMask):
        return part._with_head_axis()
    tensor = bias_tensor(part)
    if tensor is None or tensor.ndim != 3:
        return part
    return with_bias_tensor(part, tensor.unsqueeze(1))
