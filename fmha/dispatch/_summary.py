"""A call in words and numbers, holding none of its tensors."""

from typing import NamedTuple

import torch

from fmha._ops.capability import Question
from fmha._spec.addressing import steps
from fmha._spec.formats import Format, dtype_name, format_of
from fmha._spec.mask import Band, MaskSpec, PooledTiles
from fmha._spec.problem import Problem
from fmha._spec.scores import MODIFIERS, scores_of
from fmha.dispatch._text import plural


class CallSummary(NamedTuple):
    query: list[int]
    key: list[int]
    value: list[int]
    dtype: str
    heads: int
    kv_heads: int
    bias_type: str | None
    mask: str  # What the bias means.
    sequences: int | None  # In a variable-length bias.
    options: list[str]

    @classmethod
    def of(cls, question: Question) -> "CallSummary":
        inputs, problem = question[:2]
        bias, layout = inputs.attn_bias, problem.mask.layout
        out_dtype = inputs.get_output_dtype()
        cache = _describe_cache(problem)
        options = {
            cache: cache,
            f"latent value of {inputs.value.shape[-1]}": _is_latent(inputs.key, inputs.value),
            f"dropout {problem.p:g}": problem.p,
            f"scale {problem.scale:g}": inputs.scale is not None,
            **{MODIFIERS[name].label.format(x): True for name, x in scores_of(problem).items()},
            f"precision {problem.precision}": problem.precision,
            "partial": inputs.is_partial,
            f"{dtype_name(out_dtype)} output": out_dtype != inputs.query.dtype,
            "deterministic": problem.deterministic,
        }
        return cls(
            query=list(inputs.query.shape),
            key=list(inputs.key.shape),
            value=list(inputs.value.shape),
            dtype=dtype_name(inputs.query.dtype),
            heads=problem.q.shape[2] * problem.q.shape[3],
            kv_heads=problem.k.shape[2],
            bias_type=None if bias is None else type(bias).__name__,
            mask=_describe_mask(problem.mask, inputs.query.ndim, question.needs_bias_grad),
            sequences=layout and layout.num_sequences,
            options=[option for option, is_on in options.items() if is_on],
        )

    def rows(self) -> list[tuple[str, str]]:
        heads = plural(self.heads, "head")
        if self.kv_heads != self.heads:
            heads += f" sharing {plural(self.kv_heads, 'key/value head')}"
        rows = [("query", f"{self.query} {self.dtype}, {heads}")]
        if self.key == self.value:
            rows.append(("key, value", str(self.key)))
        else:
            rows += [("key", str(self.key)), ("value", str(self.value))]
        mask = self.mask
        if self.sequences is not None:
            mask += f", {plural(self.sequences, 'sequence')}"
        if self.bias_type not in (None, "Tensor", "Parameter"):
            mask += f" ({self.bias_type})"
        rows.append(("mask", mask))
        if self.options:
            rows.append(("options", ", ".join(self.options)))
        return rows

    def line(self) -> str:
        """Leaves out the number of sequences, which differs from one training step to the next."""
        shapes = f"q {self.query} k {self.key}" + f" v {self.value}" * (self.value != self.key)
        mask = "no mask" if self.mask == "none" else self.mask
        return ", ".join([f"{shapes.replace(', ', ',')} {self.dtype}", mask, *self.options])


def _describe_cache(problem: Problem) -> str:
    """Nothing for plain keys and values."""
    if problem.k_scale is None or problem.v_scale is None:
        return {Format.FP8: "packed FP8 cache", Format.INT4: "int4 cache"}.get(
            format_of(problem), ""
        )
    scales = [x for x in (problem.q_scale, problem.k_scale, problem.v_scale) if x is not None]
    varies = {axis for x in scales for axis, step in enumerate(steps(x)) if step}
    owner = "head" if varies - {0} else "tensor"
    if problem.scale_block > 1:
        owner = f"block of {problem.scale_block}"
    elif 1 in varies or (0 in varies and problem.q_scale is None):
        owner = "row"
    elif 0 in varies:
        owner = f"batch entry{' and head' * (owner == 'head')}"
    if problem.q_scale is not None:
        return f"scaled by {owner}"
    return f"{dtype_name(problem.k.dtype)} cache scaled by {owner}"


def _is_latent(key: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether the value is a view of the key's first columns."""
    return (
        value.shape[-1] < key.shape[-1]
        and torch._C._is_alias_of(key, value)  # type: ignore[attr-defined]
        and (value.storage_offset(), value.stride()) == (key.storage_offset(), key.stride())
    )


def _describe_mask(mask: MaskSpec, rank: int, is_trainable: bool) -> str:
    def shape(tensor: torch.Tensor) -> list[int]:
        heads = tensor.shape[1:3] if rank == 5 else [tensor.shape[1:3].numel()] * (rank - 3)
        return [tensor.shape[0], *heads, *tensor.shape[3:]]

    words = []
    if mask.band is not None:
        words.append(_describe_band(mask.band))
    if mask.layout is not None:
        pages = f" in pages of {mask.layout.page_size}" if mask.layout.page_size else ""
        words.append(mask.layout.kind.name.lower() + pages)
        if mask.layout.shared_prefix:
            words.append(f"shared prefix of {mask.layout.shared_prefix}")
    if mask.dense is not None:
        words.append(f"boolean {shape(mask.dense)}")
    if isinstance(mask.tiles, PooledTiles):
        words.append(f"pooled tiles in {shape(mask.tiles.cells)} cells")
    elif mask.tiles is not None:
        words.append(f"tiles {[*shape(mask.tiles.by_query)[:-1], mask.tiles.by_key.shape[3]]}")
    if mask.ranges is not None:
        words.append(f"{plural(mask.ranges.start.shape[4], 'key range')} a query")
    if mask.bias is not None:
        words.append(f"{'trainable ' * is_trainable}bias {shape(mask.bias)}")
    return ", ".join(words) or "none"


def _describe_band(band: Band) -> str:
    if band.right == 0:
        text = "causal" if band.left is None else f"causal window of {band.left + 1}"
    else:
        left, right = ("all" if reach is None else reach for reach in (band.left, band.right))
        text = f"window of {left} left and {right} right"
    return text + " from the bottom right" * band.bottom_right
