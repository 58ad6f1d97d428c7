"""PyTorch's pointwise functions, in terms of an expression's few operations.

Each is written on symbols, with the arguments that it has in PyTorch. Where it has a kink, the
`where` is turned so that the derivative there is PyTorch's.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from fmha._expressions.graph import BOOL, FLOAT, INT, kind_of
from fmha._expressions.recording import apply, by_pytorch, cast, kind, number_of, symbol

_LONGEST_PRODUCT = 8  # A whole power up to this is multiplied out.
_SQRT_HALF = math.sqrt(0.5)


def real(op: str) -> Callable[..., Any]:
    return lambda *operands: apply(op, *operands, least=FLOAT)


def plain(op: str, least: str = BOOL) -> Callable[..., Any]:
    return lambda *operands: apply(op, *operands, least=least)


def logical(op: str) -> Callable[..., Any]:
    return lambda *operands: apply(op, *[cast(x, BOOL) for x in operands])


def extreme(op: str) -> Callable[..., Any]:
    def spelling(x: Any, other: Any) -> Any:
        if isinstance(other, int):
            raise TypeError("An integer would name an axis.")
        return apply(op, x, other, least=INT)

    return spelling


def add(x: Any, other: Any, *, alpha: Any = None) -> Any:
    other = other if alpha is None else other * alpha
    return apply("or" if kind(x, other) == BOOL else "add", x, other)


def sub(x: Any, other: Any, *, alpha: Any = None) -> Any:
    return apply("sub", x, other if alpha is None else other * alpha, least=INT)


def where(condition: Any, input: Any, other: Any) -> Any:
    return apply("where", input, other, first=cast(condition, BOOL))


def floor(x: Any) -> Any:
    return apply("floor", x) if kind(x) == FLOAT else x


def trunc(x: Any) -> Any:
    return where(x < 0, -floor(-x), floor(x))


def round_to_even(x: Any) -> Any:
    below = floor(x)
    part = apply("detach", x) - below if kind(x) == FLOAT else 0 * x
    is_odd = below != 2 * floor_divide(below, 2)
    return where((part > 0.5) | ((part == 0.5) & is_odd), below + 1, below)


def floor_divide(x: Any, other: Any) -> Any:
    if kind(x, other) == FLOAT:
        return floor(div(x, other))
    return apply("floor_divide", x, other, least=INT)


def remainder(x: Any, other: Any) -> Any:
    if kind(x, other) == FLOAT:
        return x - floor_divide(x, other) * other
    return apply("remainder", x, other, least=INT)


def div(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return apply("div", x, other, least=FLOAT)
    if rounding_mode == "floor":
        return floor_divide(x, other)
    x, other = symbol(x), symbol(other)
    size = floor_divide(abs(x), abs(other))
    return where((x < 0) ^ (other < 0), -size, size)


def power(x: Any, exponent: Any) -> Any:
    whole = number_of(exponent)
    if whole == 0.5:
        return apply("sqrt", x, least=FLOAT)
    if whole is not None and abs(whole) <= _LONGEST_PRODUCT and whole == int(whole):
        factor: Any = cast(x, kind(x, exponent))
        product = math.prod([factor] * (abs(int(whole)) - 1), start=factor)
        return product if whole > 0 else 1 / product if whole else cast(1, kind(factor))
    if kind(x, exponent) == FLOAT:
        return apply("pow", x, exponent)
    if number_of(x) == 2:
        return where(exponent < 0, 0, apply("shift_left", 1, exponent))
    return by_pytorch("pow", x, exponent)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = symbol(x)
    if min is not None:
        x = where(x < min, min, x) if kind(x, min) == FLOAT else apply("maximum", x, min)
    if max is not None:
        x = where(x > max, max, x) if kind(x, max) == FLOAT else apply("minimum", x, max)
    return x


def sigmoid(x: Any) -> Any:
    small: Any = apply("exp", where(x < 0, x, -x), least=FLOAT)  # So that no derivative overflows.
    return where(x < 0, small, 1) / (1 + small)


def log1p(x: Any) -> Any:
    """What the sum rounds away is added back, so a tiny `x` keeps its digits."""
    x = cast(x, FLOAT)
    total = 1 + x
    return total.log() + where(abs(x) < 0.5, x - (total - 1), 0).detach()


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return where(x * beta > threshold, x, log1p((x * beta).exp()) / beta)


def gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return 0.5 * x * (1 + (x * _SQRT_HALF).erf())
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


def to(x: Any, *targets: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    for target in targets:
        dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", dtype)
    return x if dtype is None else cast(x, kind_of(dtype))


def full_like(x: Any, fill_value: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    return cast(fill_value, kind(x) if dtype is None else kind_of(dtype))


def dot(x: Any, other: Any) -> Any:
    """Of two rows of tensors, written out."""
    if x.ndim != 1 or x.shape != other.shape:
        raise TypeError("These are not two vectors of one length.")
    return sum(a * b for a, b in zip(x, other, strict=True))


def reshaped(x: Any, *shape: Any, dim: int | None = None) -> Any:
    """A single element in any shape is that element."""
    if any(isinstance(size, torch.dtype) for size in shape):
        raise TypeError("It would read the same bits as another type.")
    return symbol(x[(0,) * x.ndim] if x.ndim and x.shape.numel() == 1 else x)


def embedding(input: Any, weight: Any, *options: Any, **named: Any) -> Any:
    given = dict(zip(("padding_idx", "max_norm", "norm_type"), options[:3], strict=False)) | named
    if given.get("padding_idx") is not None or given.get("max_norm") is not None:
        raise TypeError("These make it more than an index.")
    if any(options[3:]) or given.get("scale_grad_by_freq") or given.get("sparse"):
        raise TypeError("These change its gradient.")
    return weight[input]


_BY_NAMES: dict[str, Callable[..., Any]] = {
    "add": add,
    "sub subtract": sub,
    "mul multiply": lambda x, other: apply("and" if kind(x, other) == BOOL else "mul", x, other),
    "div divide truediv true_divide": div,
    "floordiv floor_divide": floor_divide,
    "mod remainder": remainder,
    "fmod": lambda x, other: x - div(x, other, rounding_mode="trunc") * other,
    "neg negative": plain("neg", INT),
    "abs absolute": plain("abs", INT),
    "sign sgn": lambda x: cast(sub(x > 0, x < 0), kind(x)),
    "pos positive clone contiguous": lambda x: x,
    "detach": lambda x: apply("detach", x) if kind(x) == FLOAT else x,
    "squeeze unsqueeze view reshape view_as expand_as": reshaped,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "dim": lambda x: x.ndim,
    "is_floating_point": lambda x: x.dtype.is_floating_point,
    "dot inner matmul": dot,
    "embedding": embedding,
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: where(
        x <= min_val, min_val, where(x >= max_val, max_val, x)
    ),
    "pow": power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "exp2": lambda x: apply("pow", 2.0, x),
    "log10": lambda x: x.log() / math.log(10),
    "log1p": log1p,
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc fix": trunc,
    "round": round_to_even,
    "sigmoid": sigmoid,
    "logsigmoid log_sigmoid": lambda x: -softplus(-x),
    "softplus": softplus,
    "silu": lambda x: x * sigmoid(x),
    "gelu": gelu,
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1.0: by_pytorch("elu", x, alpha),
    "softsign": lambda x: x / (1 + abs(x)),
    "minimum": plain("minimum", INT),
    "maximum": plain("maximum", INT),
    "min": extreme("minimum"),
    "max": extreme("maximum"),
    "clamp clip": clamp,
    "clamp_min": lambda x, min: clamp(x, min),
    "clamp_max": lambda x, max: clamp(x, None, max),
    "where": where,
    "Tensor.where": lambda x, condition, other: where(condition, x, other),
    "masked_fill": lambda x, mask, value: where(mask, cast(value, kind(x)), x),
    "lt less": plain("lt", INT),
    "le less_equal": plain("le", INT),
    "gt greater": lambda x, other: apply("lt", other, x, least=INT),
    "ge greater_equal": lambda x, other: apply("le", other, x, least=INT),
    "eq": plain("eq"),
    "ne not_equal": plain("ne"),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "and and_ bitwise_and": plain("and"),
    "or or_ bitwise_or": plain("or"),
    "xor bitwise_xor": plain("xor"),
    "invert bitwise_not": plain("not"),
    "lshift bitwise_left_shift": plain("shift_left", INT),
    "rshift bitwise_right_shift": plain("shift_right", INT),
    "to type type_as": to,
    "float double half bfloat16": lambda x: cast(x, FLOAT),
    "int long short": lambda x: cast(x, INT),
    "bool": lambda x: cast(x, BOOL),
    "full_like new_tensor": full_like,
    "zeros_like": lambda x, **options: full_like(x, 0, **options),
    "ones_like": lambda x, **options: full_like(x, 1, **options),
    "new_full": lambda x, size, fill_value, **options: full_like(x, fill_value, **options),
    "new_zeros": lambda x, size, **options: full_like(x, 0, **options),
    "new_ones": lambda x, size, **options: full_like(x, 1, **options),
    **{f"logical_{op}": logical(op) for op in ("and", "or", "xor", "not")},
    **{op: real(op) for op in ("exp", "log", "log2", "tanh", "sqrt", "sin", "cos", "erf")},
}
SPELLINGS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
