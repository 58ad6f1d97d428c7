"""Calls in float8 throughout, how their results are judged, and an FP8 op that runs anywhere."""

from typing import NamedTuple

import caches
import oracle
import torch

import fmha

CODES = torch.float8_e4m3fn
# An FP8 op's error in the LSE, as a share of the largest score. On codes it comes from sums that
# keep 13 bits. From wider inputs, each term of a score is off by some percent too.
_LSE_ERROR_ON_CODES, _LSE_ERROR_FROM_WIDER = 3e-3, 0.08


class StandIn(fmha.reference.FwOp):
    """Holds the framework to what it promises an FP8 op. It rounds the inputs, not the weights."""

    NAME = "stand_inF"
    SUPPORTED_DTYPES = frozenset({CODES, torch.float16, torch.bfloat16, torch.float32})
    SUPPORTS_FLOAT8_QUERY = True
    SUPPORTS_ALIBI = False
    ERROR_ATOL = dict.fromkeys(SUPPORTED_DTYPES, 0.4) | {CODES: 1e-3}
    ERROR_RTOL = dict.fromkeys(SUPPORTED_DTYPES, 0.1) | {CODES: 5e-3}
    ERROR_L2 = dict.fromkeys(SUPPORTED_DTYPES, 0.06) | {CODES: 3e-3}

    @classmethod
    def problem_reasons(cls, problem, target):
        return [] if problem.q.dtype == CODES or problem.precision == "fp8" else ["needs FP8"]

    @classmethod
    def run(cls, problem, needs_gradient):
        assert (problem.q_scale is not None) == (problem.q.dtype == CODES)
        assert problem.q_scale is None or problem.out_dtype.itemsize in (2, 4)
        real = {
            name: _real(getattr(problem, name), getattr(problem, f"{name}_scale"), problem)
            for name in "qkv"
        }
        plain = problem._replace(**real, q_scale=None, k_scale=None, v_scale=None, scale_block=1)
        return super().run(plain, needs_gradient)


def _real(x, scale, problem):
    if scale is None:
        scale = x.float().abs().amax(-1).clamp(min=1e-30) / torch.finfo(CODES).max
        x = (x.float() / scale[..., None]).to(CODES)
    elif scale.shape[1] != x.shape[1]:
        assert scale.shape[1] == -(-x.shape[1] // problem.scale_block)
        scale = scale.repeat_interleave(problem.scale_block, 1)[:, : x.shape[1]]
    assert scale.dtype == torch.float32 and scale.shape == x.shape[:-1]
    return x.float() * scale[..., None]


def coded(x, form, dtype=CODES, is_signed=False):
    """As `caches.coded`, with two more forms: "batch", for each entry's heads, and a block size.

    With `is_signed`, some scales are negative, and some are zero over codes that are not.
    """
    if form == "batch" or isinstance(form, int):
        block = x.shape[1] if form == "batch" else form
        shape = x.shape[0], -(-x.shape[1] // block), *x.shape[2:-1]
        scale = (0.02 + 0.1 * torch.rand(shape)).to(x.device)
    else:
        block, (codes, scale, real) = 1, caches.coded(x, form, dtype)
        if not is_signed:
            return caches.Coded(codes, scale, real)

    def by_row(scale):
        if scale.ndim == x.ndim - 1:
            scale = scale.repeat_interleave(block, 1)[:, : x.shape[1]]
        return scale.double()[..., None]

    is_used = x.isfinite().all(-1, keepdim=True)
    codes = (x.double() / by_row(scale)).where(is_used, torch.nan).float().to(dtype)
    if is_signed:
        signs = torch.tensor([-1, 1, 0, 1, -1], device=x.device).roll(int(torch.randint(5, ())))
        scale = scale * signs[torch.arange(scale.numel()) % len(signs)].view(scale.shape)
    return caches.Coded(codes, scale, codes.double() * by_row(scale))


class Call(NamedTuple):
    codes: tuple  # q, k and v.
    scales: dict  # The keywords.
    real: tuple  # What the codes stand for, in float64.

    @staticmethod
    def of(q, k, v, form="head", dtype=CODES, is_signed=False):
        """`form` may be one for each tensor."""
        forms = form if isinstance(form, tuple) else (form,) * 3
        each = [coded(x, own, dtype, is_signed) for x, own in zip((q, k, v), forms, strict=True)]
        codes, scales, real = zip(*each, strict=True)
        keywords = dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))
        keywords["scale_block"] = next((x for x in forms if isinstance(x, int)), None)
        return Call(codes, keywords, real)


def assert_accurate(op, results, real, bias=None, *, dtype=CODES, **options):
    """Judges "out" and perhaps "lse" against float64. `dtype` is that of the query which was given.

    An op with FP8 products has its own tolerance. Any other is held to what bfloat16 allows.
    """
    q, k, v = real
    if not op.SUPPORTS_FLOAT8_QUERY:
        oracle.assert_accurate(results, q.bfloat16(), k, v, bias, **options)
        return
    exact = oracle.evaluate(torch.float64, q, k, v, bias, None, **options)
    out, expected = results["out"].detach().double(), exact["out"]
    torch.testing.assert_close(out, expected, atol=op.ERROR_ATOL[dtype], rtol=op.ERROR_RTOL[dtype])
    assert (out - expected).norm() <= op.ERROR_L2[dtype] * expected.norm()
    if "lse" in results:
        products = q.double().movedim(1, -2) @ k.double().movedim(1, -1)
        scale = options.get("scale", q.shape[-1] ** -0.5)
        share = _LSE_ERROR_ON_CODES if dtype == CODES else _LSE_ERROR_FROM_WIDER
        allowed = share * oracle.largest(scale * products) + 1e-4
        assert results["lse"].dtype == torch.float32
        lse = results["lse"].detach().double()
        torch.testing.assert_close(lse, exact["lse"], atol=allowed, rtol=0)


def check(op, q, k, v, bias=None, form="head", dtype=CODES, is_signed=False, **options):
    """Judges `op` on float8 codes near these inputs. Skips the test if it refuses them."""
    call = Call.of(q, k, v, form, dtype, is_signed)
    results = caches.attend(op, *call.codes, bias, **call.scales, **options)
    default = torch.float32 if options.pop("partial", False) else torch.bfloat16
    assert results["out"].dtype == options.pop("output_dtype", default)
    assert results["out"].is_contiguous()
    assert_accurate(op, results, call.real, bias, **options)
    if op.SUPPORTS_FLOAT8_QUERY:  # Without an LSE it may round otherwise.
        out = fmha.memory_efficient_attention(*call.codes, bias, **call.scales, **options, op=op)
        assert_accurate(op, {"out": out}, call.real, bias, **options)
