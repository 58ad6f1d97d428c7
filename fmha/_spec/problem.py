"""A validated call in the single form that backends run."""

from typing import Any, NamedTuple

import torch

from fmha._spec.functions import ScoreFunction
from fmha._spec.mask import MaskSpec

# The tensors of a call by name: its arguments and, as a plan runs, buffers and results too.
Tensors = dict[str, Any]
# Tangents of the inputs; or, which comes to the same, the gradients of their gradients.
DIRECTIONS = ("along_q", "along_k", "along_v", "along_bias", "along_captured")


class Problem(NamedTuple):
    """``G`` key/value heads, each serving ``H`` query heads; without grouping ``H`` is 1.

    Tensors are views of the caller's, with any strides and alignment: an op copies what it cannot
    read in place. No size is zero when an op runs, though single sequences may be empty.
    """

    q: torch.Tensor  # [B, M, G, H, K]
    k: torch.Tensor  # [B, N, G, K]; see pages.py for a paged cache.
    v: torch.Tensor  # [B, N, G, Kv]
    mask: MaskSpec
    scale: float  # Zero, or of either sign and a normal number in the dtype of the LSE.
    p: float  # Dropout probability, 0 to 1.
    seed: torch.Tensor | None  # From `dropout.draw_seed`; present when an op runs with p > 0.
    out_dtype: torch.dtype
    deterministic: bool
    # Only an op that declares the feature is given the fields below.
    softcap: float | None = None  # Scaled scores become softcap * tanh(s / softcap), before a bias.
    sinks: torch.Tensor | None = None  # [G, H], contiguous float32. They count in the LSE.
    k_scale_shift: torch.Tensor | None = None  # [B, N, G]: an FP8 cache's coefficient words.
    v_scale_shift: torch.Tensor | None = None
    # [S|1, G, H] for S sequences, contiguous float32. After the bias, a score loses
    # slope * |i + keys - queries - j|, with positions and counts taken within the sequence.
    alibi_slopes: torch.Tensor | None = None
    wants_lse: bool = True  # With False, the forward may return any tensor in its place.
    # With a float8 key and value, both are present: float32, shaped as the cache's first three
    # axes, and expanded where a tensor or a head has one scale.
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None
    # Present exactly with a float8 query, whose key and value are float8 too: float32 [B, M, G, H],
    # and expanded likewise.
    q_scale: torch.Tensor | None = None
    # A scale whose axis 1 is shorter than its tensor's has an entry there for each block of so many
    # rows, of which the last may be short. Only an op that takes a float8 query is given one.
    scale_block: int = 1
    precision: str | None = None  # "fp8" permits an op to round the inputs and weights to float8.
    # After any softcap and before the bias, a score becomes score_mod(score, s, g * H + h, i, j),
    # for positions i and j within sequence s.
    score_mod: ScoreFunction | None = None
    # [B, G, H, M], contiguous, in the LSE's dtype and full of -inf. A forward raises each entry to
    # the largest score that its query sees, after all modifiers but sinks.
    max_scores: torch.Tensor | None = None
    # A hint that key ranges probably show only a few first keys. It changes no result.
    has_compacted_keys: bool = False
    # In forward mode, the tangents that are not zero. Each is shaped as its tensor, and the last
    # as the "dcaptured" of `score_mod`. There are then no sinks.
    along_q: torch.Tensor | None = None
    along_k: torch.Tensor | None = None
    along_v: torch.Tensor | None = None
    along_bias: torch.Tensor | None = None
    along_captured: torch.Tensor | None = None

    @property
    def directions(self) -> list[str]:
        return [name for name in DIRECTIONS if getattr(self, name) is not None]

    def tensors(self) -> Tensors:
        own = {name: x for name, x in self._asdict().items() if isinstance(x, torch.Tensor)}
        return own | self.mask.tensors() | (self.score_mod.tensors() if self.score_mod else {})

    def with_tensors(self, tensors: Tensors) -> "Problem":
        """The inverse of `tensors`."""
        layout, band = self.mask[:2]
        mask = MaskSpec.of(band, layout and layout.form, tensors)
        fields = zip(self._fields, self, strict=True)
        own = [tensors.get(name, None if isinstance(x, torch.Tensor) else x) for name, x in fields]
        function = self.score_mod
        function = function and ScoreFunction.of(function.expression, tensors, function.trained)
        return Problem._make(own)._replace(mask=mask, score_mod=function)


class BackwardInputs(NamedTuple):
    """The results of any forward op, and the gradients that arrived for them. Any strides.

    They may count more keys than the problem has, after a merge or with sinks, except where the
    gradient of a bias that is constant along the keys is wanted.
    """

    out: torch.Tensor  # [B, M, G, H, Kv]; the query's dtype or float32.
    lse: torch.Tensor  # [B, G, H, M]
    grad_out: torch.Tensor  # Shape and dtype of `out`.
    grad_lse: torch.Tensor | None
    needs_bias_grad: bool

    @staticmethod
    def of(tensors: Tensors, needs_bias_grad: bool) -> "BackwardInputs":
        results = tensors["out"], tensors["lse"], tensors["grad_out"], tensors.get("grad_lse")
        return BackwardInputs(*results, needs_bias_grad)


class ProblemGradients(NamedTuple):
    """Each has the shape and dtype of its tensor in the `Problem`, in memory of its own."""

    dq: torch.Tensor
    dk: torch.Tensor
    dv: torch.Tensor
    dbias: torch.Tensor | None = None


class SecondGradients(NamedTuple):
    """The gradients of a backward's results, each multiplied by a direction and all summed.

    The backward counts as a function of the inputs, `grad_out`, the LSE and
    ``delta = sum(grad_out * out) - grad_lse``, each free of the others. Dtypes may be wider. Those
    of captured tensors are added to the problem's "dcaptured", and the direction's is theirs.
    """

    inputs: ProblemGradients
    grad_out: torch.Tensor  # [B, M, G, H, Kv]
    lse: torch.Tensor  # [B, G, H, M]
    delta: torch.Tensor  # [B, G, H, M]


class ResultsAndRates(NamedTuple):
    """A forward's results, each followed by its tangent, of its shape and dtype. All contiguous."""

    out: torch.Tensor
    out_rate: torch.Tensor
    lse: torch.Tensor
    lse_rate: torch.Tensor


class Resources(NamedTuple):
    """What an op allocates beyond its results, as `explain` reports it."""

    copies: tuple[str, ...] = ()  # One phrase for each input that is copied, saying why.
    workspace_bytes: int = 0
