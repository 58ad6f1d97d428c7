"""A score function as kernels run it: what a source generator has to spell, and no more.

Kinds are "bool", "int32", "int64" and "float", which is float32. An operation's operands have its
own kind, except as noted.

============================== =====================================================================
product                        ``q . k``, before the scale, which may have any sign
batch, head, query, key        int32. The sequence, ``g * H + h``, and positions in the sequence
literal                        `value`, which is 0, 1 or NaN
number                         ``floats[value]``, or else ``integers[value]``
load                           Element ``args[0]`` of captured tensor `value`, converted to the kind
cast                           From any other kind but to bool; a float is cut towards 0
where                          ``args[0]`` is bool
lt, le, eq, ne                 Of two operands of one kind
add, sub, mul, neg, abs        Each float result is rounded by itself
minimum, maximum               NaN if either is
and, or, xor, not              Of bools or integers
shift_left, shift_right        By 0 to one less than the width; the second keeps the sign
quotient                       Of integers, cut towards 0. The divisor is never 0
fma, div, pow, exp, log, log2, As accurate as C's
tanh, sqrt, sin, cos, erf,
floor
fast_exp2, fast_log2,          The hardware's approximations
fast_tanh, fast_reciprocal
============================== =====================================================================

A kernel may evaluate a program for rows and keys that only pad a tile, and for hidden scores. So:

- It limits the offset of a load to ``0 .. args[1]`` wherever a position may be outside its
  sequence. For any other position, the offset is inside the tensor.
- It masks by selection after the program, whose result may be NaN there.
- Where a weight is 0, every gradient is 0, though the `slope` or a `Share.factor` may be NaN.
"""

import enum
from typing import NamedTuple

import torch

from fmha._expressions.graph import Node

INT32, INT64 = "int32", "int64"


class Varies(enum.IntEnum):
    """What a node's value depends on, beside the batch and the head."""

    NOTHING = 0
    QUERY = 1
    KEY = 2
    DIAGONAL = 3  # Only ``key - query``, though its operands may depend on more.
    PAIR = 4  # The query and the key.
    SCORE = 5


class Share(NamedTuple):
    """``dcaptured[place] += factor * dscore`` for each score, where that is not 0.

    "dcaptured" is one zeroed float32 vector for all the trained tensors, and ``dscore`` is the
    gradient of the program's result.
    """

    place: int  # A node. It is inside the vector for positions that are inside their sequence.
    factor: int | None  # A node, or None for 1.


class Program(NamedTuple):
    """All that a kernel is compiled for. Numbers, sizes and strides are not part of it."""

    nodes: tuple[Node, ...]
    varies: tuple[Varies, ...]  # For each node.
    dtypes: tuple[torch.dtype, ...]  # Of the captured tensors.
    score: int  # The node that replaces ``scale * product``, softcap included.
    # For a backward. The derivative of `score` by ``scale * product``; None is 1.
    slope: int | None = None
    shares: tuple[Share, ...] = ()


class BoundProgram(NamedTuple):
    program: Program
    floats: tuple[float, ...]  # Each is a float32.
    integers: tuple[int, ...]  # Each fits the kind of its node.
