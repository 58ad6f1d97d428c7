"""Refuses an append whose tensors do not fit together. It runs once for each set of forms."""

from collections.abc import Sequence

import torch

from fmha._spec.addressing import Operand
from fmha._spec.float8 import FLOAT8_DTYPES
from fmha._spec.formats import INT4_GROUPS

# A tensor's name, shape, strides and dtype, whether its address is aligned, and its device.
Form = tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype, bool, torch.device]
ARGUMENTS = {
    "k": "key",
    "v": "value",
    "q": "query",
    "k_cache": "key_cache",
    "v_cache": "value_cache",
    "k_scale_shift": "fp8_scale_shift[0]",
    "v_scale_shift": "fp8_scale_shift[1]",
    "cos": "rotary_cos",
    "sin": "rotary_sin",
}
_REAL_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_REAL = "float16, bfloat16, float32 or float64"


def _found(x: Operand) -> str:
    return f"{ARGUMENTS.get(x.name, x.name)} is {x.dtype} {list(x.shape)}"


def check_devices(devices: dict[str, torch.device]) -> None:
    home = devices["k_cache"]
    for name, device in devices.items():
        if device != home:
            raise ValueError(
                f"{ARGUMENTS.get(name, name)} is on {device}; move it to the cache's, {home}."
            )


def _check_rank(x: Operand) -> None:
    if len(x.shape) not in (4, 5):
        raise ValueError(f"{_found(x)}; it must have two axes of rows, one or two of heads, and K.")


def _check_tokens(x: Operand) -> None:
    _check_rank(x)
    if x.dtype not in _REAL_DTYPES:
        raise ValueError(f"{_found(x)}; it must be {_REAL}. A cache's dtype sets its quantization.")


def check_format(new: Operand, cache: Operand, coefficients: Operand | None) -> None:
    _check_tokens(new)
    _check_rank(cache)
    size, widths = new.shape[-1], [new.shape[-1]]
    has_words = coefficients is not None and coefficients.name.endswith("shift")
    if coefficients and cache.dtype not in ((torch.int32,) if has_words else FLOAT8_DTYPES):
        raise ValueError(
            f"{_found(cache)}, but {ARGUMENTS.get(coefficients.name, coefficients.name)} is for "
            f"{'an int32' if has_words else 'a float8'} cache; leave it out."
        )
    if cache.dtype == torch.int32:
        multiple = 4 if has_words else 8
        if size == 0 or size % multiple:
            raise ValueError(
                f"{_found(new)}; for {'FP8' if has_words else 'int4'} in an int32 cache, its head "
                f"size (last axis) must be a multiple of {multiple}."
            )
        int4_widths = [size // 8 + groups for groups in INT4_GROUPS if size % (8 * groups) == 0]
        widths = [size // 4] if has_words else int4_widths
    elif cache.dtype != new.dtype and cache.dtype not in FLOAT8_DTYPES:
        raise ValueError(
            f"{_found(cache)} and {_found(new)}; a cache must have its tokens' dtype, or be "
            "float8_e4m3fn, float8_e4m3fnuz, float8_e5m2 or int32."
        )
    if cache.shape[-1] not in widths:
        is_fp8 = cache.dtype == torch.int32 and 4 * cache.shape[-1] == size
        raise ValueError(
            f"{_found(cache)} and {_found(new)}; the cache's head size (last axis) must be "
            f"{' or '.join(map(str, widths))}." + " For FP8, pass fp8_scale_shift." * is_fp8
        )


def check_coefficients(given: Operand, shape: Sequence[int], cache: Operand) -> None:
    """`shape` is that in which `given` broadcasts."""
    rows = cache.shape[:-1]
    forms = f"a number, {list(rows[2:])} for the heads, or what broadcasts to {list(rows)}"
    if cache.dtype == torch.int32:
        forms = f"torch.int32 {list(rows)}"
        if given.dtype != torch.int32 or given.shape[:2] != rows[:2] or len(shape) != len(rows):
            raise ValueError(f"{_found(given)}; it must be {forms}.")
        _check_writable(given, (0, 1))
    elif given.dtype not in _REAL_DTYPES:
        raise ValueError(f"{_found(given)}; it must be {_REAL}.")
    if len(shape) != len(rows):
        raise ValueError(f"{_found(given)}; it must be {forms} and has that rank.")
    for axis, size in enumerate(shape):
        if size not in (1, rows[axis]):
            raise ValueError(
                f"{_found(given)}, which has {size} entries for axis {axis} of a cache of "
                f"{list(cache.shape)}; it must be {forms}."
            )


def _check_writable(x: Operand, axes: Sequence[int]) -> None:
    for axis in axes:
        if x.shape[axis] > 1 and not x.strides[axis]:
            raise ValueError(
                f"{_found(x)}, expanded along axis {axis}, so its entries cannot be written apart; "
                "give it memory of its own."
            )


def check_heads(
    new: Operand,
    cache: Operand,
    own: Operand,
    stored: Operand,
    coefficients: Operand | None,
    is_written: bool,
) -> None:
    """`own`, `stored` and `coefficients` have five axes, and no expanded heads."""
    if own.shape[2:4] != stored.shape[2:4]:
        raise ValueError(
            f"{_found(new)} and {_found(cache)}; their heads must agree, but without those that "
            f"are expanded they are {list(own.shape[2:4])} and {list(stored.shape[2:4])}."
        )
    _check_writable(cache, (0, 1, len(cache.shape) - 1))
    if coefficients is None or (heads := coefficients.shape[2:4]) == stored.shape[2:4]:
        return
    is_within = all(size in (1, n) for size, n in zip(heads, stored.shape[2:4], strict=True))
    if not is_within or cache.dtype == torch.int32 or (is_written and heads != (1, 1)):
        raise ValueError(
            f"{ARGUMENTS.get(coefficients.name, coefficients.name)} has the heads {list(heads)} "
            f"and its cache {list(stored.shape[2:4])}, not counting expanded ones; give it the "
            "cache's."
        )


def check_step(given: dict[str, Operand], rotary_start: int) -> None:
    """What concerns more than one cache and its tokens."""
    key = given["k"]
    for x, other in (given.get("v"), key), (given.get("v_cache"), given["k_cache"]):
        if x is not None and x.shape[:2] != other.shape[:2]:
            raise ValueError(f"{_found(x)} and {_found(other)}; their axes 0 and 1 must agree.")
    if query := given.get("q"):
        _check_tokens(query)
        if query.shape[-1] != key.shape[-1]:
            raise ValueError(
                f"{_found(query)} and {_found(key)}; their head sizes (last axis) must agree."
            )
        if "k_len" in given and query.shape[:2] != key.shape[:2]:
            raise ValueError(f"{_found(query)} and {_found(key)}; their axes 0 and 1 must agree.")
    if "cos" in given:
        _check_rotary(given["cos"], given["sin"], key.shape[-1], rotary_start)
    if positions := given.get("positions"):
        fits = positions.shape in (key.shape[:2], key.shape[1:2])
        if not fits or positions.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"{_found(positions)}; it must be int32 or int64 [{key.shape[1]}], one for each "
                "token."
            )


def _check_rotary(cos: Operand, sin: Operand, size: int, start: int) -> None:
    for x in cos, sin:
        if len(x.shape) != 2 or x.shape != cos.shape or 0 in x.shape or x.dtype not in _REAL_DTYPES:
            raise ValueError(
                f"{_found(x)}; it and its partner must be [positions, rotated columns / 2], "
                f"{_REAL}, of one shape and not empty."
            )
    if start + 2 * cos.shape[1] > size:
        raise ValueError(
            f"{_found(cos)}, which rotates {2 * cos.shape[1]} columns from rotary_start={start}, "
            f"but the head size is {size}; its last axis has one angle for each pair of columns."
        )
