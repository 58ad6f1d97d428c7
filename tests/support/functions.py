"""Score functions for tests: well-known ones, and drawn ones."""

import math
import random
from typing import Any, NamedTuple

import torch
from torch.nn import functional


class Function(NamedTuple):
    """A `score_mod` whose tensors the oracle can replace. `formula` takes them last."""

    formula: Any
    tensors: tuple = ()

    def __call__(self, *inputs):
        return self.formula(*inputs, *self.tensors)

    @property
    def trained(self):
        return {f"dcaptured{i}": x for i, x in enumerate(self.tensors) if x.requires_grad}


def _bucket(distance):
    """T5's: 8 exact ones, and then 8 that widen up to 128."""
    far = 8 + (torch.log(distance.clamp(min=1).float() / 8) / math.log(15) * 8).long()
    return torch.where(distance < 8, distance, far.clamp(max=15))


def known(batch, heads, queries, keys, device):
    """Builders by name. Between them they read and train tensors along every axis."""

    def trained(*shape, dtype=torch.float32):
        return torch.randn(shape).to(device, dtype).requires_grad_()

    def groups(count):
        return (torch.arange(count) // 23).to(device)

    return {
        "softcap": lambda: Function(lambda s, b, h, i, j: 0.7 * torch.tanh(s / 0.7)),
        "relative": lambda: Function(
            lambda s, b, h, i, j, table: s + table[h, j - i + queries],
            (trained(heads, queries + keys),),
        ),
        "buckets": lambda: Function(
            lambda s, b, h, i, j, table: s + table[_bucket((i - j).abs()), h],
            (trained(16, heads),),
        ),
        # A factor for each head, a gate for each query and a term for each key.
        "gated": lambda: Function(
            lambda s, b, h, i, j, gain, gate, term: s * gain[h] * gate[b, i].sigmoid() + term[j, h],
            (trained(heads), trained(batch, queries), trained(keys, heads, dtype=torch.bfloat16)),
        ),
        # It hides scores by itself, and all those of some queries.
        "pairs": lambda: Function(
            lambda s, b, h, i, j, pair, of_query, of_key: torch.where(
                (of_query[i] >= of_key[j]) & (i % 7 != 3), s + pair[i, j], -torch.inf
            ),
            (trained(queries, keys), groups(queries), groups(keys).to(torch.uint8)),
        ),
    }


def drawn(seed, batch, heads, queries, keys, device):
    """A small random function whose values and derivatives stay moderate.

    Only integers are compared, so no rounding can move a score across a jump.
    """
    draw, tensors = random.Random(seed), []
    generator = torch.Generator().manual_seed(seed)

    def whole(depth):
        if depth == 0:
            name = draw.choice(["b", "h", "i", "i", "j", "j", "j - i", "i - j"])
            return f"({name})"
        x, y, n = whole(depth - 1), whole(draw.randrange(depth)), draw.choice([2, 3, 7, 8, 100])
        forms = [
            *(f"{x} + {y}", f"{x} - {n} * {y}", f"{x} * {y}", f"{x} // {n}", f"{x} % {n}"),
            *(f"{x} // -{n}", f"{x} % ({y}.abs() + 1)", f"{x}.abs()", f"{x} ^ {y}", f"{x} >> 2"),
            *(f"torch.minimum({x}, {y})", f"{x} * 3000000000 // 2999999999", None),
        ]
        form = draw.choice(forms)
        dtype = draw.choice([torch.int8, torch.int32, torch.int64])
        if form is None:
            form = read(lambda shape: torch.randint(-9, 9, shape, generator=generator).to(dtype), 0)
            form += ".long()"
        return f"({form})"

    def condition(depth):
        test = f"({whole(depth)} {draw.choice(['<', '<=', '>', '>=', '!='])} {whole(0)})"
        if draw.random() < 0.6:
            return test
        return f"({test} {draw.choice(['&', '|', '^', '& ~'])} ({whole(1)} % 3 == 0))"

    def read(make, depth):
        axes = [("b", batch), ("h", heads), ("i", queries), ("j", keys), ("j - i", queries + keys)]
        axes += [(f"{whole(depth)} % 5", 5), (f"{whole(depth)}.clamp(-4, 3)", 4)]
        indices, shape = zip(*draw.sample(axes, draw.randint(1, 2)), strict=True)
        x = make(shape[::-1]).to(device).permute(*reversed(range(len(shape))))
        tensors.append(x.requires_grad_(x.is_floating_point() and draw.random() < 0.7))
        return f"t[{len(tensors) - 1}][{', '.join(indices)}]"

    def real(depth, leaf=None):
        if depth == 0:
            leaf = leaf or draw.choice(["s", "read", "read", "whole", "number"])
            if leaf == "read" and len(tensors) < 5:
                return read(lambda shape: torch.randn(shape, generator=generator), 1)
            return "s" if leaf == "s" else f"({whole(2)} % 11 * 0.25)"
        x, y = real(depth - 1, leaf), real(draw.randrange(depth))
        forms = [
            *(f"{x} + {y}", f"{x} + {y}", f"{y} - {x}", f"{x} * {y}.tanh()", f"{x} / 1.7 - {y}"),
            *(f"{x} / (1 + {y} ** 2)", f"{x} * {y}.sigmoid()", f"{x}.sin() + {y}.cos()"),
            *(f"F.softplus({x}) + {y}.erf()", f"({x} ** 2 + 1).sqrt() - {y}"),
            *(f"torch.where({condition(1)}, {x}, {y})", f"{x} + 1.5 ** {y}.tanh()"),
            f"({x} ** 2 + 2).log() + (-({y} ** 2)).exp()",
        ]
        return f"({draw.choice(forms)})"

    text = real(draw.randint(1, 3), "s")
    formula = eval(f"lambda s, b, h, i, j, *t: {text}", {"torch": torch, "F": functional})
    formula.__doc__ = text
    is_read = [f"t[{i}]" in text for i in range(len(tensors))]
    used = (x if read else x.detach() for x, read in zip(tensors, is_read, strict=True))
    return Function(formula, tuple(used))
