"""A mask function as a rule: vmap gives its entries, and its expression settles whole cells."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fmha._expressions.graph import INDICES
from fmha._expressions.trace import BRANCHES, Traced, check_signature, trace_mask_function
from fmha._tiles.format import cells_in
from fmha._tiles.intervals import settled_cells
from fmha._tiles.pool import MIXED, Rule
from fmha.attn_bias._broadcast import Shape
from fmha.attn_bias._positions import is_capturing

Tensor = torch.Tensor
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
# These wrap around, where an expression's integers do not.
_NARROW_INTEGERS = {torch.uint8, torch.int8, torch.int16}


def check_can_build(device: torch.device) -> None:
    if device.type == "meta" or is_capturing(device):
        where = "the meta device" if device.type == "meta" else "a CUDA graph's capture"
        raise ValueError(
            f"This TileMask's size depends on its values, which {where} hides. Build it beforehand "
            "on a real device, or use from_dense."
        )


def rule_of(mask_mod: MaskMod, shape: Shape, device: torch.device, is_total: bool) -> Rule:
    """Unless it `is_total`, the function may be undefined in cells that are never asked about."""
    if not callable(mask_mod):
        raise TypeError(
            f"mask_mod must be a function (batch, head, query, key) -> bool, not {mask_mod!r:.80}."
        )

    def checked(*indices: Tensor) -> Tensor:
        with _IndexOnDevice():
            result: Any = mask_mod(*indices)
        result = torch.full((), result, device=device) if isinstance(result, bool) else result
        if not isinstance(result, Tensor) or result.dtype != torch.bool or result.ndim:
            is_tensor = isinstance(result, Tensor)
            found = f"{result.dtype} {list(result.shape)}" if is_tensor else type(result).__name__
            raise TypeError(
                f"mask_mod returned {found}; it must return one bool, as a comparison does."
            )
        return result

    by_key = torch.vmap(checked, (None, None, None, 0))
    by_cell = torch.vmap(torch.vmap(by_key, (None, None, 0, None)))

    def visible(leading: tuple[Tensor, ...], query: Tensor, key: Tensor) -> Tensor:
        batch, head = leading or (query.new_zeros(len(query)),) * 2
        return by_cell(batch.flatten(), head.flatten(), query[:, :, 0], key[:, 0]).to(device)

    sizes, cells = (1, 1, *shape)[-4:], None
    if 0 not in sizes and (traced := _traced(mask_mod, visible, device)):
        used = {node.op for node in traced[0].nodes}
        leading = (
            size if name in used else 1 for name, size in zip(INDICES[:2], sizes, strict=False)
        )
        sizes = (*leading, *sizes[2:])
        try:
            cells = settled_cells(*traced, sizes, device) if is_total else None
        except IndexError:
            raise ValueError(
                f"mask_mod indexes outside a tensor, or divides by 0, for a batch, heads, queries "
                f"and keys of {list(sizes)}; give its tensors those sizes."
            ) from None
    if cells is None:
        mixed = torch.full((), MIXED, dtype=torch.uint8, device=device)
        cells = mixed.expand(*sizes[:2], *map(cells_in, sizes[2:]))
    return Rule(cells if len(shape) == 4 else cells[0, 0], visible)


def _traced(mask_mod: MaskMod, visible: Any, device: torch.device) -> Traced | None:
    """None where its expression may not say the same. Every entry is then evaluated."""
    zero = torch.zeros((1, 1, 1), dtype=torch.int64, device=device)
    try:
        with _Dtypes() as seen:
            visible((), zero, zero)  # This also reports any fault in the function.
    except TypeError:
        check_signature("mask_mod", mask_mod, INDICES)
        raise
    except RuntimeError as error:
        if "data-dependent control flow" in str(error):  # In vmap's words.
            raise ValueError(f"mask_mod {BRANCHES}") from error
        raise
    if seen.dtypes & _NARROW_INTEGERS:
        return None
    try:
        return trace_mask_function(mask_mod, device)
    except Exception:
        return None


class _Dtypes(TorchFunctionMode):
    """Collects those of the results of all operations."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
        return result


class _IndexOnDevice(TorchFunctionMode):
    """Python's indexing may read an index without axes on the host, which vmap cannot."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, index = args
            items = index if isinstance(index, tuple) else (index,)
            if any(isinstance(x, Tensor) for x in items) and all(map(_is_position, items)):
                places = [
                    None if isinstance(x, slice) else torch.as_tensor(x, device=table.device).long()
                    for x in items
                ]
                return torch.ops.aten.index(table, places)
        return func(*args, **kwargs or {})


def _is_position(x: Any) -> bool:
    """Or a whole axis."""
    if isinstance(x, Tensor):
        return not (x.ndim or x.is_floating_point() or x.dtype in (torch.bool, torch.uint8))
    return type(x) is int or (isinstance(x, slice) and x == slice(None))
