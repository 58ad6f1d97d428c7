"""Saves the files beside it, which tests/project/test_stored_data.py loads.

They stand for what users of the released commit have on disk, so never remake them with newer code.
To add one, run that commit under the oldest torch that fmha supports (these are from 2.11):

    mkdir released && git archive 1f0b69b | tar -x -C released
    PYTHONPATH=released:released/tests python tests/data/1f0b69b/make.py
"""

import json
from pathlib import Path

import oracle
import torch

import fmha
from fmha import attn_bias as ab

HERE = Path(__file__).parent
ROWS, HEADS, SIZE = 12, 2, 8
attention = fmha.memory_efficient_attention


def qkv(queries=ROWS, keys=ROWS, size=SIZE):
    return [torch.randn(1, n, HEADS, size) for n in (queries, keys, keys)]


def dense(mask, queries=ROWS, keys=ROWS):
    """What the mask adds to the scores, as the release understood it."""
    scores = torch.zeros(1, HEADS, queries, keys)
    return oracle.additive(mask, oracle.bias_tensor(mask), scores).clone()


def save_masks():
    """Those that ../saved-masks.pt lacks. Each has run once, so it holds whatever it caches."""
    bias, i = torch.randn(1, HEADS, ROWS, ROWS), torch.arange(ROWS)
    packed = ab.BlockDiagonalMask.from_seqlens([5, 3, 4], [6, 1, 5])
    longer = ab.BlockDiagonalMask.from_seqlens([2, 3], [5, 7])
    padded, pages = ([2, 3], 6, [5, 4]), torch.tensor([[2, 0], [1, 3]], dtype=torch.int32)
    ranges = ab.KeyRangeMask(
        torch.stack([0 * i, i - 2], 1), torch.stack([0 * i + 2, i + 3], 1), check=False
    )
    tiles = torch.rand(1, HEADS, 70, 130) < 0.5
    tiles[..., :64, :64], tiles[..., :64, 64:128] = True, False  # Full, empty and partial tiles.
    square = [
        ab.LowerTriangularMaskWithTensorBias(bias),
        packed,
        packed.make_causal(),
        ranges,
        ab.MaskedBias(bias > -0.5, bias, base=ab.MaskedBias(ranges, base=packed)),
    ]
    short = [
        ab.LowerTriangularMask(),
        ab.LowerTriangularFromBottomRightMask(),
        ab.LowerTriangularFromBottomRightLocalAttentionMask(3),
        ab.LocalAttentionFromBottomRightMask(2, 1),
        longer.make_causal_from_bottomright(),
        longer.make_local_attention_from_bottomright(2),
        ab.BlockDiagonalPaddedKeysMask.from_seqlens(*padded),
        ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(*padded, 2),
        ab.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local(*padded, 2, 1),
        ab.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens([2, 3], [7, 1, 12], [4, 5]),
        ab.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 3], [5, 4], pages, 3),
        ab.PagedBlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens(
            [2, 3], [1, 0], [5, 4], pages, 3
        ),
    ]
    masks = [(x, ROWS, ROWS) for x in square] + [(x, 5, ROWS) for x in short]
    saved = {}
    for mask, *sizes in [*masks, (ab.TileMask.from_dense(tiles), 70, 130)]:
        attention(*qkv(*sizes), mask)
        is_tiles = isinstance(mask, ab.TileMask)
        saved[type(mask).__name__] = mask, tiles if is_tiles else dense(mask, *sizes)
    earlier = torch.load(HERE.parent / "saved-masks.pt", weights_only=False).values()
    classes = {name for name in ab.__all__ if name.endswith(("Mask", "Bias"))} - {"AttentionBias"}
    assert classes == {*saved, *(type(mask).__name__ for mask in earlier)}
    torch.save(saved, HERE / "masks.pt")


def save_caches():
    """For each format: what is stored of the keys and of the values, and what that stands for."""
    pair = qkv(size=32)[1:]
    fp8 = [fmha.quantize_fp8(x) for x in pair]
    saved = {"original": pair, "fp8": (fp8, [fmha.dequantize_fp8(*x) for x in fp8])}
    for groups in 1, 4:
        rows = [fmha.quantize_int4(x, groups) for x in pair]
        saved[f"int4-{groups}"] = rows, [fmha.dequantize_int4(x, groups=groups) for x in rows]
    torch.save(saved, HERE / "caches.pt")


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v, extras):
        return self.function(q, k, v, **extras)


def save_programs():
    """Each takes q, k, v and a dict of tensors. programs.pt holds it and the oracle's arguments."""
    causal, saved = ab.LowerTriangularMask(), {}

    def save(name, function, bias, extras=None, *, grad=False, shapes=None, **modifiers):
        inputs = (*(x.requires_grad_(grad) for x in qkv()), extras or {})
        program = torch.export.export(Call(function), inputs, dynamic_shapes=shapes)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        torch.export.save(program, HERE / f"{name}.pt2")
        saved[name] = inputs[3], bias, modifiers

    def under(mask, **options):
        return lambda q, k, v: attention(q, k, v, mask, **options)

    shapes = [*[{1: torch.export.Dim("rows")}] * 3, {}]
    save("causal", under(causal), dense(causal), shapes=shapes)
    packed = ab.BlockDiagonalCausalMask.from_seqlens([5, 3, 4])
    save("packed", under(packed), dense(packed))

    bias = torch.randn(1, HEADS, ROWS, ROWS, requires_grad=True)
    terms = {"alibi_slopes": torch.tensor([0.5, 0.125]), "sinks": torch.randn(HEADS)}
    terms["sinks"].requires_grad_()
    capped = {"softcap": 1.5, "scale": 0.5}

    def modified(q, k, v, **extras):
        return attention(q, k, v, **extras, **capped)

    save("modifiers", modified, bias, {"attn_bias": bias, **terms}, grad=True, **terms, **capped)

    def tiled(q, k, v, visible):
        return attention(q, k, v, ab.TileMask.from_dense(visible))

    visible = torch.rand(1, HEADS, ROWS, ROWS) < 0.5
    save("tiles", tiled, visible, {"visible": visible})

    reference = fmha.reference.FwOp, fmha.reference.BwOp
    save("op", under(causal, op=reference), dense(causal), grad=True)
    save("op-name", under(causal, op="reference"), dense(causal))
    with fmha.force("reference"):
        save("force", under(causal), dense(causal), grad=True)
    with fmha.disable("cutlass", "triton"):
        save("disable", under(causal), dense(causal))
        with fmha.disable("portable"):  # Which leaves a CPU nothing.
            save("disable-all", under(causal), dense(causal))
    torch.save(saved, HERE / "programs.pt")


def save_keys():
    """By each op's public name, the string that stands for it in a program."""
    modules = "ck ck_decoder ck_splitk cudnn cutlass cutlass_blackwell cutlass_sm80 decoder"
    modules += " efficient flash flash3 portable reference triton triton_splitk"
    keys = {
        f"{module}.{name}": op._key
        for module in modules.split()
        for name, op in sorted(vars(getattr(fmha, module)).items())
        if name.startswith(("FwOp", "BwOp")) and isinstance(op, type)
    }
    assert {op._key for op in (*fmha.ALL_FW_OPS, *fmha.ALL_BW_OPS)} <= set(keys.values())
    (HERE / "op-keys.json").write_text(json.dumps(keys, indent=1) + "\n")


if __name__ == "__main__":
    for save in save_masks, save_caches, save_programs, save_keys:
        torch.manual_seed(0)
        save()
