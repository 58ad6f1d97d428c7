"""What the tests of the framework share. They use few kernel variants: K is 64 throughout."""

import oracle
import torch

import fmha

attention = fmha.memory_efficient_attention
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.float16 if torch.cuda.is_available() else torch.float32


def tensors(*, batch=2, rows=24, keys=None, heads=(2,), kv_heads=None, grad=True, **options):
    options = {"device": DEVICE, "dtype": DTYPE, "requires_grad": grad, **options}
    key_shape = (batch, rows if keys is None else keys, *(kv_heads or heads), 64)
    shapes = (batch, rows, *heads, 64), key_shape, key_shape
    return [torch.randn(shape, **options) for shape in shapes]


def meta(*, size=64, dtype=torch.float16, grad=False):
    return [torch.empty(2, 128, 4, size, dtype=dtype, device="meta", requires_grad=grad)] * 3


def check(function, q, k, v, bias=None, **options):
    """Judges `function(q, k, v, bias)` and its gradients against float64."""
    leaves = {"dq": q, "dk": k, "dv": v}
    if (held := oracle.bias_tensor(bias)) is not None and held.requires_grad:
        leaves["dbias"] = held
    if (sinks := options.get("sinks")) is not None and sinks.requires_grad:
        leaves["dsinks"] = sinks
    out = function(q, k, v, bias)
    assert out.is_contiguous()
    grad = torch.randn_like(out)
    results = dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], grad), strict=True))
    oracle.assert_accurate({"out": out, **results}, q, k, v, bias, grad, **options)


class ApplyFwOp(fmha.AttentionFwOpBase):
    """An op written for xFormers: it has only `apply`, and pads its LSE."""

    NAME = "applyF"
    OPERATOR = staticmethod(oracle.attention)
    SUPPORTED_DEVICES = frozenset({"cpu", "cuda"})
    SUPPORTED_MAX_K = 128
    SUPPORTS_BMGHK = True
    SUPPORTED_ATTN_BIAS_TYPES = (
        type(None),
        torch.Tensor,
        fmha.LowerTriangularMask,
        fmha.attn_bias.BlockDiagonalCausalMask,
    )

    @classmethod
    def apply(cls, inp, needs_gradient):
        q, k, v, bias = inp.query, inp.key, inp.value, inp.attn_bias
        assert q.ndim >= 4 and q.shape[2:-1] == k.shape[2:-1]
        assert type(bias) in cls.SUPPORTED_ATTN_BIAS_TYPES
        if isinstance(bias, torch.Tensor):
            assert bias.shape == (q.shape[0], *q.shape[2:-1], q.shape[1], k.shape[1])
        out, lse = cls.OPERATOR(q.double(), k.double(), v.double(), bias)
        lse = torch.nn.functional.pad(lse.float(), (0, -q.shape[1] % 32), value=torch.inf)
        out = out.to(q.dtype)
        return out, fmha.Context(lse, out) if needs_gradient else None
