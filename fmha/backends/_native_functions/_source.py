"""Writes a program as the ``ScoreFunction`` of csrc/cuda/function.

Only this file's own words, and counts, reach the source.
"""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch

from fmha._expressions.graph import BOOL, FLOAT
from fmha._expressions.program import INT32, INT64, Program, Varies
from fmha.backends._native_functions._analysis import (
    BY_SCORE,
    LEAVES,
    MOVING,
    costs_of,
    inputs_of,
    is_brief,
    is_costly,
    is_scattered,
    numbers_of,
    own_nodes,
    rates_of,
)

_MOST_UNROLLED = 56  # Instructions for each score. A longer function runs in a loop.
ITEMS = {
    **{torch.float16: "Half", torch.bfloat16: "BFloat16"},
    **{torch.float32: "float", torch.float64: "double"},
    **{torch.bool: "uint8_t", torch.uint8: "uint8_t", torch.int8: "int8_t"},
    **{torch.int16: "int16_t", torch.int32: "int32_t", torch.int64: "int64_t"},
}
_TYPES = {BOOL: "bool", INT32: "int32_t", INT64: "int64_t", FLOAT: "float"}
_NUMBERS = {INT64: "longs", INT32: "ints", FLOAT: "floats"}  # In the order of the fields.
_INPUTS = {"batch": "batch", "head": "head", "query": "query", "key": "key", "product": "product"}
_FOR_ANY = {
    **{"lt": "{0} < {1}", "le": "{0} <= {1}", "eq": "{0} == {1}", "ne": "{0} != {1}"},
    **{"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "where": "{0} ? {1} : {2}"},
    "cast": "{type}({0})",
}
_FOR_BOOLS = {
    **_FOR_ANY,
    **{"not": "!{0}", "abs": "{0}", "add": "{0} | {1}", "mul": "{0} & {1}"},
    **{"minimum": "{0} & {1}", "maximum": "{0} | {1}"},
}
_FOR_INTEGERS = {
    **_FOR_ANY,
    **{op: f"{op}({{0}}, {{1}})" for op in ("add", "sub", "mul")},
    **{"neg": "sub({type}(0), {0})", "abs": "{0} < 0 ? sub({type}(0), {0}) : {0}"},
    **{"minimum": "{0} < {1} ? {0} : {1}", "maximum": "{0} > {1} ? {0} : {1}"},
    **{"not": "~{0}", "quotient": "{0} / {1}"},
    # Outside a sequence the count may be any.
    "shift_left": "u{type}({0}) << ({1} & (8 * sizeof({type}) - 1))",
    "shift_right": "{0} >> ({1} & (8 * sizeof({type}) - 1))",
}
_FOR_FLOATS = {
    **_FOR_ANY,
    **{op: f"{op}({{0}}, {{1}})" for op in ("add", "mul", "minimum", "maximum")},
    **{op: f"{op}({{0}})" for op in ("fast_exp2", "fast_log2", "fast_tanh")},
    **{op: f"{op}f({{0}})" for op in ("exp", "log", "log2", "tanh", "sqrt", "sin", "cos")},
    **{"erf": "erff({0})", "floor": "floorf({0})", "fast_reciprocal": "fast_reciprocal({0})"},
    **{"sub": "add({0}, -{1})", "neg": "-{0}", "abs": "fabsf({0})", "div": "{0} / {1}"},
    **{"fma": "fmaf({0}, {1}, {2})", "pow": "powf({0}, {1})"},
}
_SPELLINGS = {BOOL: _FOR_BOOLS, INT32: _FOR_INTEGERS, INT64: _FOR_INTEGERS, FLOAT: _FOR_FLOATS}
# The struct that holds each level's values, and its name.
_PARTS = {
    Varies.NOTHING: ("Once", "once"),
    Varies.QUERY: ("OfQuery", "of_query"),
    Varies.KEY: ("OfKey", "of_key"),
    Varies.DIAGONAL: ("OfDiagonal", "of_diagonal"),
}
_POSITIONS = "const Once& once, Position at"
_POSITION = "[[maybe_unused]] const int query = at.query, key = at.key;"
_POINT = f"const auto& [once, of_query, of_key, of_diagonal, at, product] = point; {_POSITION}"


@functools.lru_cache(256)
def struct_of(program: Program, is_backward: bool, reports_max_scores: bool) -> str:
    writer, is_long = _Writer(program), costs_of(program).instructions > _MOST_UNROLLED
    flags = {
        "IsBackward": is_backward,
        "IsBrief": is_brief(program),
        "IsLong": is_long,
        "ReportsMaxScores": reports_max_scores,
        "HasSlope": program.slope is not None,
        "HasShares": bool(program.shares),
        "RatesReadParts": any(
            program.varies[x] for x in inputs_of(program, rates_of(program), BY_SCORE)
        ),
    }
    lines = [f"static constexpr bool k{name} = {str(x).lower()};" for name, x in flags.items()]
    lines += [*writer.fields(reports_max_scores), *writer.parts(), *writer.results()]
    return (
        '#include "cuda/function/operations.cuh"\n#define FMHA_FUNCTION\n'
        "namespace fmha::function {\nstruct ScoreFunction {\n"
        + "".join(f"  {line}\n" for line in lines)
        + "};\n}\n"
    )


class _Writer:
    def __init__(self, program: Program) -> None:
        self._program = program

    def fields(self, reports_max_scores: bool) -> Iterable[str]:
        """In the order of `Arguments`."""
        program = self._program
        for number, dtype in enumerate(program.dtypes):
            yield f"const {ITEMS[dtype]}* captured{number};"
        yield from ["float* max_scores;"] * reports_max_scores
        yield from ["float* dcaptured;"] * bool(program.shares)
        of_shares = {INT64: "int64_t gradient_length;", INT32: "uint32_t last_copy;"}
        for kind, name in _NUMBERS.items():
            if program.shares and kind in of_shares:
                yield of_shares[kind]
            if count := len(numbers_of(program, kind)):
                yield f"{_TYPES[kind]} {name}[{count}];"

    def parts(self) -> Iterable[str]:
        """A struct for each level below the pair, and the function that fills it."""
        program = self._program
        fixed = own_nodes(program, range(len(program.nodes)), [Varies.NOTHING])
        yield f"struct Once {{{self._fields(fixed, self._type)} }};"
        head = "FMHA_DEVICE Once once(int batch, int head)"
        yield from self._function(head, fixed, [Varies.NOTHING])
        read = inputs_of(program, [program.score, *rates_of(program)], BY_SCORE)
        for level in Varies.QUERY, Varies.KEY, Varies.DIAGONAL:
            yield from self._part(
                _PARTS[level][0], sorted(x for x in read if program.varies[x] is level)
            )
        parts = "".join(f" {struct} {name};" for struct, name in _PARTS.values())
        yield f"struct Point {{{parts} Position at; float product; }};"

    def _part(self, struct: str, held: Sequence[int]) -> Iterable[str]:
        """It is evaluated as `Loaded`, which does not wait for its loads, and widened by `of`."""
        widened = ", ".join(f"{self._type(x)}(loaded.v{x})" for x in held)
        yield f"struct {struct} {{{self._fields(held, self._type)}"
        yield f"  static constexpr bool kIsCostly = {str(is_costly(self._program, held)).lower()};"
        yield f"  struct Loaded {{{self._fields(held, self._loaded_type)} }};"
        yield f"  FMHA_DEVICE static {struct} of(const Loaded& loaded) {{ return {{{widened}}}; }}"
        yield "};"
        head = f"FMHA_DEVICE {struct}::Loaded part({struct}, {_POSITIONS})"
        # A diagonal's operands vary more than it does.
        yield from self._function(head, held, MOVING, _POSITION, is_part=True)

    @staticmethod
    def _fields(numbers: Sequence[int], type_of: Callable[[int], str]) -> str:
        return "".join(f" {type_of(x)} v{x};" for x in numbers)

    def results(self) -> Iterable[str]:
        program, visits = self._program, ""
        yield from self._at_point("score(", program.score)
        yield from self._at_point("slope(", program.slope)
        for number, (place, factor) in enumerate(program.shares):
            flags = (str(x).lower() for x in (is_scattered(program, place), factor is not None))
            share = f"Share<{number}, Varies({program.varies[place]:d}), {', '.join(flags)}>"
            kind = _TYPES[program.nodes[place].kind]
            head = f"FMHA_DEVICE {kind} place({share}, {_POSITIONS}, float product)"
            yield from self._function(head, [place], MOVING, _POSITION)
            yield from self._at_point(f"factor({share}, ", factor)
            visits += f" visit({share}{{}});"
        yield f"template <class Visit> FMHA_DEVICE static void for_each_share(Visit visit) {{{visits} }}"  # noqa: E501

    def _at_point(self, start: str, result: int | None) -> Iterable[str]:
        head = f"FMHA_DEVICE float {start}const Point& point)"
        if result is None:
            return [f"{head} const {{ return 1.f; }}"]
        return self._function(head, [result], BY_SCORE, first=_POINT)

    def _function(
        self,
        head: str,
        results: Sequence[int],
        levels: Sequence[Varies],
        first: str = "",
        is_part: bool = False,
    ) -> Iterable[str]:
        """It evaluates the nodes of `levels`, and reads all others from their parts."""
        own = own_nodes(self._program, results, levels)
        yield f"{head} const {{ {first}".rstrip()
        for number in own:
            yield f"  const {self._loaded_type(number)} v{number} = {self._value(number, own)};"
        names = (f"v{x}" if is_part else self._name(x, own) for x in results)
        yield f"  return {{{', '.join(names)}}};"
        yield "}"

    def _type(self, number: int) -> str:
        return _TYPES[self._program.nodes[number].kind]

    def _loaded_type(self, number: int) -> str:
        """A 16-bit float stays as it was loaded until it is used. Widening would wait for it."""
        op, kind, _, tensor = self._program.nodes[number]
        is_moving = op == "load" and self._program.varies[number] is not Varies.NOTHING
        dtype = self._program.dtypes[tensor] if is_moving else None
        return ITEMS[dtype] if dtype in (torch.float16, torch.bfloat16) else _TYPES[kind]

    def _name(self, number: int, own: Sequence[int]) -> str:
        op, kind, _, value = self._program.nodes[number]
        if op == "number":
            return f"{_NUMBERS[kind]}[{numbers_of(self._program, kind).index(value)}]"
        if op == "literal":
            return '__builtin_nanf("")' if value != value else f"{_TYPES[kind]}({int(value)})"
        if op in LEAVES:
            return _INPUTS[op]
        if number not in own:
            return f"{_PARTS[self._program.varies[number]][1]}.v{number}"
        return f"v{number}" if self._loaded_type(number) == _TYPES[kind] else f"float(v{number})"

    def _value(self, number: int, own: Sequence[int]) -> str:
        nodes = self._program.nodes
        op, kind, args, value = nodes[number]
        names = [self._name(x, own) for x in args]
        if op in _INPUTS:
            return _INPUTS[op]
        if op == "load":
            return f"{self._loaded_type(number)}(load(captured{value:d}, {names[0]}, {names[1]}))"
        if op == "cast" and nodes[args[0]].kind == FLOAT:
            return f"truncated({names[0]})"
        return _SPELLINGS[kind][op].format(*names, type=_TYPES[kind])
