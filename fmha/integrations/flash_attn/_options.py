"""What FlashAttention's arguments mean in fmha's terms."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from fmha._spec.mask import Band
from fmha._spec.scalars import python_number
from fmha.attn_bias._base import CAUSAL_FROM_BOTTOM_RIGHT, two_sided_window
from fmha.attn_bias._positions import as_integer, smaller
from fmha.dispatch._overrides import Settings

Tensor = torch.Tensor
Window = Sequence[int]
NO_WINDOW = (-1, -1)
_UNBOUNDED = 2**30


def band_of(causal: bool, window: Window) -> Band | None:
    """The last query is aligned to the last key. A negative reach is no limit."""
    if type(window) is not tuple or window != NO_WINDOW:
        if not hasattr(window, "__len__") or len(window) != 2:
            raise ValueError(f"window_size is {window!r}; it must be (left, right), or (-1, -1).")
        left, right = (as_integer("window_size", x, -(2**63)) for x in window)
        if left >= 0 or (right >= 0 and not causal):
            right = 0 if causal else _UNBOUNDED if right < 0 else right
            return two_sided_window(_UNBOUNDED if left < 0 else left, right)
    return CAUSAL_FROM_BOTTOM_RIGHT if causal else None


def modifiers(softcap: float, alibi_slopes: Tensor | None) -> dict[str, Any] | None:
    """Only a positive softcap is one."""
    if not softcap and alibi_slopes is None:
        return None
    is_capped = softcap is not None and not python_number(softcap) <= 0
    return {"softcap": softcap if is_capped else None, "alibi_slopes": alibi_slopes}


def settings(deterministic: bool, sm_margin: int = 0) -> Settings | None:
    if not deterministic and not sm_margin:
        return None
    return Settings(bool(deterministic), as_integer("sm_margin", sm_margin, 0))


def bound(name: str, given: Any, rows: int) -> int:
    """On a sequence's length. One that is in a tensor is not read."""
    if given is None or isinstance(given, Tensor):
        return rows
    return smaller(as_integer(name, given, 0), rows)


def check_integers(name: str, x: Any, rank: int, count: int | None, query: Tensor) -> None:
    """`count` is the size that axis 0 must have."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor of int32, not {type(x).__name__}.")
    fits = x.ndim == rank and (x.shape[0] > 0 if count is None else x.shape[0] == count)
    if not fits or x.dtype not in (torch.int32, torch.int64) or x.device != query.device:
        wanted = ["sequences + 1" if count is None else str(count), "pages"][:rank]
        raise ValueError(
            f"{name} is {x.dtype} {list(x.shape)} on {x.device}; it must be torch.int32 "
            f"[{', '.join(wanted)}] on {query.device}."
        )


def refuse(**arguments: object) -> NoReturn:
    """Names the first that is neither None nor 0."""
    name = next(n for n, x in arguments.items() if isinstance(x, Tensor) or x)
    raise NotImplementedError(
        f"{name} is not supported: this is fmha under FlashAttention's name. Leave it out, or "
        "install FlashAttention and run without the alias."
    )


def unbound(name: str, x: Any, rank: int, count: int) -> tuple[Tensor, ...]:
    """The tensors that `x` stacks on its third axis from the end."""
    if not isinstance(x, Tensor) or x.ndim != rank or x.shape[-3] != count:
        found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        rows = "tokens" if rank == 4 else "batch, length"
        raise ValueError(f"{name} is {found}; it must be [{rows}, {count}, heads, size].")
    return x.unbind(-3)
