"""What composable_kernel's source rules out, as reasons."""

from collections.abc import Iterator

from fmha._spec.extents import Extents
from fmha._spec.formats import dtype_name
from fmha._spec.problem import Problem
from fmha.backends._native_training import MAX_LENGTH
from fmha.backends.ck._arguments import DROPOUT_STEPS, dropout_rate

# A buffer instruction takes its offset in bytes, and CK marks an invalid one with the top bit.
MAX_SPAN_BYTES = 1 << 31
_HEAD_MULTIPLE = 8  # Rows are read in vectors of 16 bytes.
_MAX_GRID_SIDE = 65535
_LARGEST_TILE = 128
_DROPOUT_TOLERANCE = 0.025  # Of the rate, and of its complement.


def span_bytes(rows: int, stride: int) -> int:
    """What CK addresses from the start of one head of one sequence, in a 16-bit tensor."""
    return 2 * (rows + _LARGEST_TILE) * stride


def reasons(problem: Problem, direction: str) -> Iterator[str]:
    call = Extents.of(problem)
    for size in sorted({call.key_dim, call.value_dim}):
        if size % _HEAD_MULTIPLE:
            yield f"head size is {size}; needs a multiple of {_HEAD_MULTIPLE}"
    if problem.scale <= 0:  # It scales after masking, which would turn -inf into inf or NaN.
        yield f"scale is {problem.scale:g}; needs a positive one"
    p = problem.p
    if p and (p == 1 or abs(dropout_rate(p) - p) > _DROPOUT_TOLERANCE * min(p, 1 - p)):
        yield f"p is {p:g}; needs one close to a multiple of 1/{DROPOUT_STEPS}, and below 1"
    bias = problem.mask.bias
    if bias is not None and bias.dtype != problem.q.dtype:
        found, wanted = dtype_name(bias.dtype), dtype_name(problem.q.dtype)
        yield f"the bias is {found}; needs the query's, {wanted}"
    scores = (call.batch, call.groups, call.heads, call.queries, call.keys)
    trains_bias = direction == "backward" and bias is not None and bias.requires_grad
    if trains_bias and bias is not None and bias.shape != scores:
        yield (
            "the trainable bias is broadcast, and CK writes a gradient for every score; "
            "expand the bias to accept that memory"
        )
    yield from _size_reasons(problem, call, direction)


def _size_reasons(problem: Problem, call: Extents, direction: str) -> Iterator[str]:
    heads = call.groups * call.heads
    sides = {
        "sequences": call.sequences,
        "heads": heads,
        "tiles of queries": -(-call.max_queries // _LARGEST_TILE),
    }
    for name, count in sides.items():
        if count > _MAX_GRID_SIDE:
            yield f"the call has {count} {name}; needs at most {_MAX_GRID_SIDE}"
    if (length := max(call.queries, call.keys)) >= MAX_LENGTH:
        yield f"length is {length}; needs less than {MAX_LENGTH}"

    # Each stride stands for the tensor, its copy, and the results of its length.
    width = max(call.key_dim, call.value_dim)
    query_stride = max(problem.q.stride(1), heads * width, 2 * width)  # The last is float32 dq's.
    key_heads = heads if direction == "backward" else call.groups
    key_stride = max(problem.k.stride(1), problem.v.stride(1), key_heads * width)
    spans = {
        "queries": span_bytes(call.max_queries, query_stride),
        "keys": span_bytes(call.max_keys, key_stride),
    }
    bias = problem.mask.bias
    if bias is not None and (bias.requires_grad or (bias.shape[-2] > 1 and bias.stride(-2))):
        spans["bias rows"] = span_bytes(call.max_queries, max(bias.stride(-2), call.keys))
    for name, span in spans.items():
        if span >= MAX_SPAN_BYTES:
            yield f"the {name} of one sequence span {span} bytes; needs less than 2 GiB"
