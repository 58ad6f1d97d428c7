"""A call, flattened into the types that a `torch.library` operator can take."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fmha._core.inputs import ScaleShift
from fmha._core.mask import Band, Layout, MaskPart, MaskSpec, Ranges, Tiles
from fmha._core.ops import OPS_BY_KEY
from fmha._core.scalars import is_numpy
from fmha.dispatch._routes import Options

Tensor = torch.Tensor

SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? dense, Tensor? q_start, "
    "Tensor? k_start, Tensor? k_len, Tensor? pages, Tensor? seed, Tensor? k_scale_shift, "
    "Tensor? v_scale_shift, Tensor? cells, Tensor? by_query, Tensor? by_key, Tensor? range_start, "
    "Tensor? range_end, Tensor? slopes, Tensor? sinks, "
    "SymInt[] extents, SymInt[] band, str layout, float p, float? scale, "
    "float? softcap, ScalarType? output_dtype, bool is_partial, "
    "bool needs_gradient, bool needs_bias_grad, str forward_op, str backward_op, str overrides, "
    "Tensor? numbers=None"
)
TENSOR_COUNT = 19
_UNBOUNDED = -1


class Arguments(NamedTuple):
    """In the order of `SCHEMA`: tensors first, in the caller's rank."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dense: Tensor | None
    q_start: Tensor | None
    k_start: Tensor | None
    k_len: Tensor | None
    pages: Tensor | None
    seed: Tensor | None
    k_scale_shift: Tensor | None
    v_scale_shift: Tensor | None
    cells: Tensor | None
    by_query: Tensor | None
    by_key: Tensor | None
    range_start: Tensor | None
    range_end: Tensor | None
    slopes: Tensor | None  # From `lower_slopes`.
    sinks: Tensor | None  # The last tensor.
    extents: list[int]  # max_q, max_k and page_size. Symbolic, so new lengths do not recompile.
    band: list[int]  # The fields of a Band, or none.
    layout: str  # The name of its kind, or empty.
    p: float
    scale: float | None
    softcap: float | None
    output_dtype: torch.dtype | None
    is_partial: bool
    needs_gradient: bool
    needs_bias_grad: bool
    forward_op: str  # The key of an op, or empty.
    backward_op: str
    overrides: str
    # Float64 on the CPU: p, scale and softcap, where a traced graph cannot know one of them.
    numbers: Tensor | None = None

    def mask(self) -> MaskSpec:
        layout = band = None
        if self.q_start is not None:
            max_q, max_k, page_size = self.extents
            tensors = (self.q_start, self.k_start, self.k_len)
            layout = Layout(MaskPart[self.layout], *tensors, max_q, max_k, self.pages, page_size)
        if self.band:
            left, right = (None if reach == _UNBOUNDED else reach for reach in self.band[:2])
            band = Band(left, right, bool(self.band[2]))
        bias = (
            None if self.bias is None else self.bias.detach().requires_grad_(self.needs_bias_grad)
        )
        tiles = ranges = None
        if self.cells is not None:
            tiles = Tiles(*map(_with_contiguous_rows, (self.cells, self.by_query, self.by_key)))
        if self.range_start is not None and self.range_end is not None:
            ranges = Ranges(self.range_start.contiguous(), self.range_end.contiguous())
        return MaskSpec(layout, band, self.dense, bias, tiles, ranges)

    def contiguous_slopes(self) -> Tensor | None:
        return None if self.slopes is None else self.slopes.contiguous()

    def options(self, is_traced: bool = True) -> Options:
        ops = [OPS_BY_KEY[key] if key else None for key in (self.forward_op, self.backward_op)]
        p, scale, softcap = self.p, self.scale, self.softcap
        if self.numbers is not None:
            p, *given = self.numbers.tolist()
            scale, softcap = (
                None if x is None else y for x, y in zip((scale, softcap), given, strict=True)
            )
        scalars = (p, scale, self.output_dtype, self.is_partial)
        return Options._make((*scalars, *ops, self.overrides, softcap, is_traced))

    def scale_shift(self) -> ScaleShift | None:
        keys, values = self.k_scale_shift, self.v_scale_shift
        return None if keys is None or values is None else (keys, values)


def _with_contiguous_rows(x: Any) -> Tensor:
    """Under vmap, the mapped axis may have lain among the last two."""
    return x if x[:1, :1, :1].is_contiguous() else x.contiguous()


def flatten(
    tensors: tuple[Tensor, Tensor, Tensor],
    mask: MaskSpec,
    seed: Tensor | None,
    options: Options,
    needs_gradient: bool,
    scale_shift: ScaleShift | None = None,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
) -> Arguments:
    layout, band, tiles, ranges = mask.layout, mask.band, mask.tiles, mask.ranges
    reaches = []
    if band is not None:
        reaches = [_UNBOUNDED if reach is None else reach for reach in (band.left, band.right)]
        reaches.append(int(band.bottom_right))
    numbers, given = None, (options.p, options.scale, options.softcap)
    if any(is_numpy(x) for x in given):
        numbers = torch.stack([_on_host(0.0 if x is None else x) for x in given])
        options = with_stand_ins(options)
    return Arguments(
        query=tensors[0],
        key=tensors[1],
        value=tensors[2],
        bias=mask.bias,
        dense=mask.dense,
        q_start=None if layout is None else layout.q_start,
        k_start=None if layout is None else layout.k_start,
        k_len=None if layout is None else layout.k_len,
        pages=None if layout is None else layout.pages,
        seed=seed,
        k_scale_shift=None if scale_shift is None else scale_shift[0],
        v_scale_shift=None if scale_shift is None else scale_shift[1],
        cells=None if tiles is None else tiles.cells,
        by_query=None if tiles is None else tiles.by_query,
        by_key=None if tiles is None else tiles.by_key,
        range_start=None if ranges is None else ranges.start,
        range_end=None if ranges is None else ranges.end,
        slopes=slopes,
        sinks=sinks,
        extents=[] if layout is None else [layout.max_q, layout.max_k, layout.page_size],
        band=reaches,
        layout="" if layout is None else layout.kind.name,
        p=float(options.p),
        scale=None if options.scale is None else float(options.scale),
        softcap=None if options.softcap is None else float(options.softcap),
        output_dtype=options.output_dtype,
        is_partial=options.is_partial,
        needs_gradient=needs_gradient,
        needs_bias_grad=needs_gradient and mask.needs_gradient,
        forward_op="" if options.forward is None else options.forward._key,
        backward_op="" if options.backward is None else options.backward._key,
        overrides=options.overrides,
        numbers=numbers,
    )


def _on_host(number: Any) -> Tensor:
    if is_numpy(number):
        return torch.as_tensor(number, device="cpu").double()
    return torch.full((), number, dtype=torch.float64, device="cpu")


def with_stand_ins(options: Options) -> Options:
    """With a valid number in place of each that is known only when the operator runs."""
    p, scale, softcap = (
        1.0 if is_numpy(x) else x for x in (options.p, options.scale, options.softcap)
    )
    changed: dict[str, Any] = {"p": p, "scale": scale, "softcap": softcap}
    return options._replace(**changed)
