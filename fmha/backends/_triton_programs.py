"""Spells a score function's `Program` as a Triton function, for prefill and decoding alike.

The source holds only words of the tables below, and the numbers of nodes. Triton is imported when
a kernel first calls the function.
"""

import dataclasses
import functools
import hashlib
import linecache
import math
import types
from typing import Any

import torch

from fmha._expressions.graph import FLOAT
from fmha._expressions.program import INT64, Program, Varies
from fmha._ops.draft import Draft
from fmha._spec.formats import dtype_name
from fmha._spec.functions import CAPTURED
from fmha._spec.problem import Problem
from fmha._spec.target import Target
from fmha.backends import _programs
from fmha.native._triton import POINTER_TYPES, Stride
from fmha.native._triton_support import interpreting

_INPUTS = ("product", "batch", "head", "query", "key")
_TYPES = {"bool": "tl.int1", "int32": "tl.int32", "int64": "tl.int64", "float": "tl.float32"}
_NAN = "tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)"
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "quotient": "//", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "shift_left": "<<", "shift_right": ">>",
}  # fmt: skip
_ANYWHERE = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "log", "log2", "sin", "cos", "erf", "floor")},
    **{op: f"tl.{op}({{0}}, {{1}}, tl.PropagateNan.ALL)" for op in ("minimum", "maximum")},
    "neg": "{0} * -1",  # Triton's minus sign subtracts from 0, which loses the sign of a zero.
    "not": "~{0}",
    "cast": "{0}.to({kind})",
    "where": "tl.where({0}, {1}, {2})",
    "fma": "tl.fma({0}, {1}, {2})",
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "exp": "libdevice.exp({0})",
    "tanh": "libdevice.tanh({0})",
    "pow": "libdevice.pow(*tl.broadcast({0}, {1}))",
    "fast_exp2": "tl.exp2({0})",
    "fast_log2": "tl.log2({0})",
    "fast_tanh": "libdevice.tanh({0})",
    "fast_reciprocal": "1.0 / {0}",
}
_ASSEMBLY = 'tl.inline_asm_elementwise("{}", "{}", [{}], {}, True, 1)'
_ON_NVIDIA = _ANYWHERE | {
    "fast_log2": "libdevice.fast_log2f({0})",
    "fast_tanh": _ASSEMBLY.format("tanh.approx.f32 $0, $1;", "=f,f", "{0}", "tl.float32"),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Generated:
    """A kernel's constant. ``evaluate(values, product, batch, head, query, key)`` runs the program.

    Positions must lie inside their sequence. Each value keeps the smallest shape that it
    broadcasts from. It returns the score, the slope, and for each share its place and factor.
    """

    source: str
    shares: tuple[bool, ...]  # For each, whether its place depends on ``key - query`` alone.
    has_slope: bool
    is_interpreted: bool

    def __repr__(self) -> str:
        """Triton keys its cache on disk by this."""
        facts = repr(dataclasses.astuple(self)).encode()
        return f"score_function_{hashlib.sha256(facts).hexdigest()}"

    @property
    def evaluate(self) -> Any:
        return _define(self)


def reasons(problem: Problem, direction: str) -> list[str]:
    captured = problem.score_mod.captured if problem.score_mod else ()
    unknown = sorted({dtype_name(x.dtype) for x in captured if x.dtype not in POINTER_TYPES})
    own = [f"score_mod reads a tensor of {name}, which it cannot load" for name in unknown]
    return _programs.program_reasons(problem, direction) + own


def generate(problem: Problem, target: Target, direction: str) -> Generated | None:
    if problem.score_mod is None:
        return None
    program, floats, _ = _programs.program_of(problem, direction)
    is_interpreted = interpreting() and not target.hypothetical
    return _generate(program, len(floats), None if is_interpreted else target.vendor)


def values_of(draft: Draft, direction: str) -> tuple[Any, ...] | None:
    """The first argument of `Generated.evaluate`. No value, size or address is compiled in."""
    if draft.problem.score_mod is None:
        return None
    program, floats, integers = _programs.program_of(draft.problem, direction)
    tensors = (draft.operands[f"{CAPTURED}{i}"] for i in range(len(program.dtypes)))
    wide = {x.value for x in program.nodes if (x.op, x.kind) == ("number", INT64)}
    return (
        *(x._replace(is_aligned=False) for x in tensors),
        *floats,
        *(Stride(n) if i in wide else int(n) for i, n in enumerate(integers)),
        0,  # So that it is never empty.
    )


@functools.lru_cache(256)
def _generate(program: Program, floats: int, vendor: str | None) -> Generated:
    lines = [f"def evaluate(values, {', '.join(_INPUTS)}):"]
    lines += [f"x{i} = {_spell(program, i, floats, vendor)}" for i in range(len(program.nodes))]

    def factor(node: int | None) -> str:
        return "tl.full((), 1, tl.float32)" if node is None else f"x{node}"

    shares = "".join(f", x{x.place}, {factor(x.factor)}" for x in program.shares)
    lines.append(
        f"return tl.broadcast(x{program.score}, product)[0], {factor(program.slope)}{shares}"
    )
    by_diagonal = tuple(program.varies[x.place] == Varies.DIAGONAL for x in program.shares)
    source = "\n    ".join(lines) + "\n"
    return Generated(source, by_diagonal, program.slope is not None, vendor is None)


def _spell(program: Program, number: int, floats: int, vendor: str | None) -> str:
    op, kind, args, value = program.nodes[number]
    names, type_name = [f"x{i}" for i in args], _TYPES[kind]
    if op in _INPUTS:
        return op
    if op == "literal":
        return _NAN if math.isnan(value) else f"tl.full((), {int(value)}, {type_name})"
    if op == "number":
        index = len(program.dtypes) + (0 if kind == FLOAT else floats) + value
        return f"tl.cast(values[{index:d}], {type_name})"
    if op == "load":
        by_pair = vendor == "nvidia" and program.varies[number] >= Varies.DIAGONAL
        return f"{_load(value, names[0], program.dtypes[value], by_pair)}.to({type_name})"
    if (op, kind) == ("mul", FLOAT) and any(
        number in x.args and x.op in ("add", "sub", "neg") for x in program.nodes
    ):  # The compiler would fuse a plain product with the sum, and not round it.
        return f"tl.fma({names[0]}, {names[1]}, 0.0)"
    return (_ON_NVIDIA if vendor == "nvidia" else _ANYWHERE)[op].format(*names, kind=type_name)


def _load(tensor: int, offset: str, dtype: torch.dtype, by_pair: bool) -> str:
    """Triton would load a whole tile in a layout of its own, and move it through shared memory.

    An instruction for each element leaves it in the registers of the thread that has its score.
    """
    pointers, bits = f"(values[{tensor:d}] + {offset})", 8 * dtype.itemsize
    if not by_pair or bits > 32:
        return f"tl.load({pointers})"
    instruction, address = f"ld.global.nc.u{bits} $0, [$1];", f"{pointers}.to(tl.int64)"
    word = _ASSEMBLY.format(instruction, "=r,l", address, "tl.uint32")
    return f"{word}.to(tl.uint{bits}).to(values[{tensor:d}].dtype.element_ty, bitcast=True)"


@functools.cache
def _define(generated: Generated) -> Any:
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    file, source = f"<{generated!r}>", generated.source
    linecache.cache[file] = len(source), None, source.splitlines(True), file  # Triton reads it.
    library = _interpreted_library() if generated.is_interpreted else libdevice
    scope: dict[str, Any] = {"__name__": repr(generated), "tl": tl, "libdevice": library}
    exec(compile(source, file, "exec"), scope)
    return scope["evaluate"] if generated.is_interpreted else triton.jit(scope["evaluate"])


def _interpreted_library() -> Any:
    """The interpreter has no libdevice. Its tensors hold NumPy's arrays."""
    import numpy as np

    def lifted(function: Any) -> Any:
        def apply(x: Any, *others: Any) -> Any:
            data = function(*(y.handle.data for y in (x, *others)))
            return type(x)(type(x.handle)(data, x.handle.dtype), x.type)

        return apply

    return types.SimpleNamespace(exp=lifted(np.exp), tanh=lifted(np.tanh), pow=lifted(np.power))
