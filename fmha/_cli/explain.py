"""Show which ops would run a call, and why the others would not.

Nothing is allocated, compiled or launched. The exit status is 1 if no op can run the call.

examples:
  python -m fmha explain --shape 4,4096,16,128 --causal --backward
  python -m fmha explain --shape 1,8192,32,128 --kv-heads 8 --documents 5000,3192 --target sm80
  python -m fmha explain --shape 64,1,32,128 --kv-heads 8 --keys 4096 --page-size 16 --causal
  python -m fmha explain --shape 1,16384,16,128 --dtype float8_e4m3fn --scale-block 128
"""

import argparse
import json
from typing import Any

import torch

from fmha import attn_bias as biases
from fmha._api.explain import explain
from fmha._cli import _caches, _options
from fmha._spec.float8 import is_float8, working_dtype
from fmha.attn_bias._base import Bias

_DTYPES = _options.DTYPES | _options.FLOAT8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shape_help = "the query's: B,M,H,K or B,M,K or B,M,G,H,K (default: %(default)s)"
    add = _options.add_tensors(parser, shape_help, _DTYPES).add_argument
    add("--scale-block", type=_options.size, metavar="T", help="float8 has a scale every T tokens")
    parser.set_defaults(shape="1,4096,16,128", dtype="bfloat16")
    add = _options.add_mask(parser).add_argument
    add("--bias", choices=("fixed", "trainable", "bool"), help="a tensor with an entry a score")
    add("--mask", choices=("tiles", "ranges"), help="a TileMask or a KeyRangeMask")
    _caches.add_arguments(parser)

    add = parser.add_argument_group("call").add_argument
    add("--backward", action="store_true", help="gradients are needed")
    add("--dropout", type=float, default=0.0, metavar="P", help="the dropout probability")
    add("--scale", type=float, help="a custom scale")
    add("--softcap", type=float, metavar="CAP", help="scores are capped with tanh")
    add("--alibi", action="store_true", help="each head has an ALiBi slope")
    add("--sinks", action="store_true", help="each head has an attention sink")
    add("--partial", action="store_true", help="partial attention, for a later merge")
    add("--deterministic", action="store_true", help="as torch.use_deterministic_algorithms(True)")
    add("--precision", choices=("fp8",), help="16-bit inputs may be rounded to it")
    add("--op", metavar="BACKEND", help="force this backend")

    parser.add_argument("--target", help="answer for another machine: sm80, gfx942, cpu, ...")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    query, key, value = _tensors(arguments)
    bias: Bias
    if _caches.has_layout(arguments):
        query, key, value, bias = _caches.laid_out(arguments, query, key, value)
    else:
        bias = _positional_bias(arguments)
    bias = _with_tensors(bias, arguments, query, key)
    key, value, scales = _caches.formatted(arguments, key, value)
    if arguments.scale_block is not None:
        scales |= _block_scales(arguments, {"q": query, "k": key, "v": value})
    trains = arguments.backward or arguments.bias == "trainable"
    for_each_head = query.new_empty(query.shape[2:-1], dtype=torch.float32)
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(was_deterministic or arguments.deterministic)
    try:
        decision = explain(
            query,
            key,
            value,
            bias,
            arguments.dropout,
            arguments.scale,
            target=arguments.target,
            op=arguments.op,
            softcap=arguments.softcap,
            alibi_slopes=for_each_head if arguments.alibi else None,
            sinks=for_each_head if arguments.sinks else None,
            precision=arguments.precision,
            is_partial=arguments.partial,
            needs_gradient=trains,
            **scales,
        )
    finally:
        torch._C._set_deterministic_algorithms(was_deterministic)
    print(json.dumps(decision.to_dict(), indent=2) if arguments.json else decision)
    return int(decision.forward is None or (trains and decision.backward is None))


def _tensors(arguments: argparse.Namespace) -> list[torch.Tensor]:
    if not 3 <= len(arguments.shape) <= 5:
        raise ValueError(f"--shape has {len(arguments.shape)} sizes; give 3, 4 or 5.")
    batch, rows, *heads, size = arguments.shape
    if (groups := arguments.kv_heads) is not None:
        if len(heads) != 1 or groups == 0 or heads[0] % groups:
            raise ValueError(f"--kv-heads {groups} needs --shape B,M,H,K, with H a multiple of it.")
        heads = [groups, heads[0] // groups]
    kv_heads = [heads[0], 1] if len(heads) == 2 else heads
    keys = rows if arguments.keys is None else arguments.keys
    value_size = size if arguments.value_size is None else arguments.value_size
    shapes = (
        (batch, rows, *heads, size),
        (batch, keys, *kv_heads, size),
        (batch, keys, *kv_heads, value_size),
    )
    for name, shape in zip(("query", "key", "value"), shapes, strict=True):
        _options.check_size(name, shape)
    _options.check_size("the output", (*shapes[0][:-1], value_size))
    return [torch.empty(shape, dtype=_DTYPES[arguments.dtype], device="meta") for shape in shapes]


def _block_scales(
    arguments: argparse.Namespace, tensors: dict[str, torch.Tensor]
) -> dict[str, Any]:
    block = arguments.scale_block
    if block == 0 or arguments.cache_scale:
        raise ValueError("--scale-block must be at least 1, and does not go with --cache-scale.")
    shapes = {n: (x.shape[0], -(-x.shape[1] // block), *x.shape[2:-1]) for n, x in tensors.items()}
    return {"scale_block": block} | {
        f"{name}_scale": x.new_empty(shapes[name], dtype=torch.float32)
        for name, x in tensors.items()
        if is_float8(x)
    }


def _with_tensors(
    bias: Bias, arguments: argparse.Namespace, query: torch.Tensor, key: torch.Tensor
) -> Bias:
    scores = (query.shape[0], *query.shape[2:-1], query.shape[1], key.shape[1])
    if arguments.bias or arguments.mask == "tiles":
        _options.check_size("the scores", scores)
    if arguments.mask == "tiles":
        tiles = biases.TileMask.from_dense(query.new_empty(scores, dtype=torch.bool))
        bias = tiles if bias is None else biases.MaskedBias(tiles, base=bias)
    elif arguments.mask == "ranges":
        ranges = biases.KeyRangeMask(0, query.new_empty(query.shape[1], dtype=torch.int32))
        bias = ranges if bias is None else biases.MaskedBias(ranges, base=bias)
    if not arguments.bias:
        return bias
    is_mask = arguments.bias == "bool"
    tensor = query.new_empty(
        scores,
        dtype=torch.bool if is_mask else working_dtype(query.dtype),
        requires_grad=arguments.bias == "trainable",
    )
    if bias is None:
        return tensor
    return biases.MaskedBias(*((tensor, None) if is_mask else (None, tensor)), base=bias)


def _positional_bias(arguments: argparse.Namespace) -> Bias:
    window = arguments.window
    if arguments.documents:
        packed = biases.BlockDiagonalMask.from_seqlens(arguments.documents, device="cpu")
        if window is not None:
            return packed.make_local_attention(window)
        return packed.make_causal() if arguments.causal else packed
    if window is not None:
        return biases.LowerTriangularFromBottomRightLocalAttentionMask(window)
    return biases.LowerTriangularMask() if arguments.causal else None
