"""The lowering, judged by a plain interpreter that insists on what `Program` promises."""

import functions
import pytest
import torch

import fmha
from fmha._expressions.program import Varies
from fmha.backends._programs import program_of

SIZES = 2, 3, 19, 37
DTYPES = {"bool": torch.bool, "int32": torch.int64, "int64": torch.int64, "float": torch.float32}
OPERATIONS = {
    **{op: getattr(torch, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "quotient": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "fma": lambda x, y, z: x * y + z,
    "cast": lambda x: x,
}


def bound_program(score_mod, sizes=SIZES, direction="backward", dtype=torch.float16):
    batch, heads, queries, keys = sizes
    q, k = (torch.zeros(batch, n, heads, 8, dtype=dtype) for n in (queries, keys))
    problem = fmha.Inputs(q, k, k, scale=0.5, score_mod=score_mod).to_problem()
    function = problem.score_mod
    function = function._replace(
        trained=tuple(i for i, x in enumerate(function.captured) if x.requires_grad)
    )
    return program_of(problem._replace(score_mod=function), direction), function


def indices(sizes=SIZES):
    return torch.meshgrid(*map(torch.arange, sizes), indexing="ij")


def interpret(bound, captured, products):
    program, values = bound.program, []
    inputs = dict(zip(("batch", "head", "query", "key"), indices(), strict=True), product=products)
    for (op, kind, args, value), varies in zip(program.nodes, program.varies, strict=True):
        operands = [values[i] for i in args]
        if op in inputs:
            x = inputs[op]
        elif op == "number":
            x = torch.tensor((bound.floats if kind == "float" else bound.integers)[value])
        elif op == "literal":
            x = torch.tensor(value)
        elif op == "load":
            assert operands[0].min() >= 0 and operands[0].max() <= operands[1].max()
            x = captured[value].detach().as_strided([int(operands[1].max()) + 1], [1])[operands[0]]
        else:
            kinds = {program.nodes[i].kind for i in args[op == "where" :]}
            assert len(kinds) == 1 and (kinds == {kind} or kind == "bool" or op == "cast")
            x = (OPERATIONS.get(op) or getattr(torch, op.removeprefix("fast_")))(*operands)
        x = x.to(DTYPES[kind]).expand(SIZES)
        assert kind != "int32" or torch.equal(x, x.int().long())
        same = {
            Varies.NOTHING: (x, x[..., :1, :1].expand(SIZES)),
            Varies.QUERY: (x, x[..., :1].expand(SIZES)),
            Varies.KEY: (x, x[..., :1, :].expand(SIZES)),
            Varies.DIAGONAL: (x[..., 1:, 1:], x[..., :-1, :-1]),
        }
        torch.testing.assert_close(*same.get(varies, (x, x)), equal_nan=True)
        values.append(x)
    return values


@pytest.mark.parametrize("seed", range(60))
def test_a_program_computes_its_function_and_derivatives(seed):
    function = functions.drawn(seed, *SIZES, "cpu")
    bound, traced = bound_program(function, dtype=[torch.float16, torch.float32][seed % 2])
    program, products, gradient = bound.program, torch.randn(SIZES), torch.randn(SIZES)
    values = interpret(bound, traced.captured, products)

    scores = (products / 2).requires_grad_()
    expected = function(scores, *indices())
    trained = [traced.captured[i] for i in traced.trained]
    dscores, *dcaptured = torch.autograd.grad(expected, [scores, *trained], gradient)
    torch.testing.assert_close(values[program.score], expected, atol=1e-5, rtol=1e-5)
    slope = 1 if program.slope is None else values[program.slope]
    torch.testing.assert_close(gradient * slope, dscores, atol=1e-4, rtol=1e-4)
    total = torch.zeros(traced.starts[-1])
    for place, factor in program.shares:
        shares = gradient if factor is None else gradient * values[factor]
        total.index_add_(0, values[place].flatten(), shares.flatten())
    wanted = torch.cat([x.flatten() for x in dcaptured] or [total])
    torch.testing.assert_close(total, wanted, atol=1e-3, rtol=1e-3)


def test_new_numbers_and_lengths_give_the_same_program():
    def relative(length, width, factor):
        table = torch.randn(3, 2 * length)
        return bound_program(
            lambda s, b, h, i, j: factor * s + table[h, j - i + length] + (i // width - j % width),
            (2, 3, length, length),
        )[0]

    first, second = relative(100, 10, 0.5), relative(3000, 48, 1.0)
    assert first.program == second.program
    assert first.integers != second.integers


def test_a_relative_table_is_read_once_for_each_diagonal_and_unchecked():
    table = torch.randn(3, 19 + 37)
    program = bound_program(lambda s, b, h, i, j: s + table[h, j - i + 19])[0].program
    by_varies = dict(zip(program.varies, program.nodes, strict=True))
    assert by_varies[Varies.DIAGONAL].op == "load" and Varies.PAIR not in by_varies
    assert program.varies.count(Varies.SCORE) == 2 and by_varies[Varies.SCORE].op == "fma"
    assert not {"where", "minimum", "maximum"} & {x.op for x in program.nodes}


def test_softcap_as_a_function_takes_the_built_in_three_operations():
    bound, _ = bound_program(lambda s, *_: 30 * torch.tanh(s / 30), direction="forward")
    operations = [x.op for x in bound.program.nodes if x.args]
    assert operations == ["mul", "fast_tanh", "mul"]


@pytest.mark.parametrize(
    "formula",
    [
        lambda s, i, j, table: s + table[i + j],
        lambda s, i, j, table: s + table[-3 * j],
        lambda s, i, j, table: s + table[table[i].long() * 10**10],
        lambda s, i, j, table: s + i // (j - 5),
        lambda s, i, j, table: torch.where(i < 9, s, table[i + j]),
        lambda s, i, j, table: torch.where((table[i + j] > 0) & (table[2 * j] < 0), s, 0),
    ],
)
def test_a_fault_is_nan_as_in_the_evaluation(formula):
    table = torch.arange(40.0)
    bound, traced = bound_program(lambda s, b, h, i, j: formula(s, i, j, table))
    found = interpret(bound, traced.captured, torch.zeros(SIZES))[bound.program.score]
    assert found.isnan().any() and not found.isnan().all()
    torch.testing.assert_close(found, traced(torch.zeros(SIZES), *indices()), equal_nan=True)


@pytest.mark.parametrize(
    "formula",
    [
        lambda s, j, table: torch.where(j < 9, s + table(j), s),
        lambda s, j, table: s + torch.where(j >= 9, 0, table(j)),
        lambda s, j, table: s + ((j < 9) & (table(j) > 4)),
        lambda s, j, table: s + ((table(j) > 4) | (j >= 9)),
    ],
)
def test_an_index_may_be_guarded(formula):
    table, scores, key = torch.arange(9.0), torch.zeros(SIZES), indices()[3]
    bound, traced = bound_program(lambda s, b, h, i, j: formula(s, j, table.__getitem__))
    expected = formula(scores, key, lambda j: table[j.clamp(max=8)])
    assert torch.equal(interpret(bound, traced.captured, scores)[bound.program.score], expected)
    assert torch.equal(traced(scores, *indices()), expected)
