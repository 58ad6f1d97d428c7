"""The attention functions."""

from typing import Any

import torch
from typing_extensions import Unpack

from fmha._call.attend import attend
from fmha._call.chunks import KeysAfter, checked_keys_after
from fmha._ops.base import AttentionOp, FwOpType
from fmha._spec.float8 import Precision, Scale
from fmha._spec.formats import ScaleShift
from fmha._spec.functions import ScoreMod
from fmha._spec.scores import Scores
from fmha._spec.validation import refuse_dropout
from fmha.attn_bias._base import Bias

Tensor = torch.Tensor


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | FwOpType | str | None = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    score_mod: ScoreMod | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    fp8_scale_shift: ScaleShift | None = None,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    scale_block: int | None = None,
    precision: Precision | None = None,
) -> Tensor:
    """``dropout(softmax(scale * query @ key.T + attn_bias), p) @ value``, for each head.

    Differentiable in the query, key, value, a bias tensor and sinks: twice with the portable and
    reference backends, and once with the others. A query that sees no key gives zeros.

    Args:
        query: ``[B, M, H, K]``; ``[B, M, K]`` for one head; ``[B, M, G, H, K]`` for grouped heads.
        key: ``[B, N, ..., K]``, in the query's rank. With grouped heads, ``[B, N, G, 1, K]`` or
            that expanded along ``H``. With a paged mask, it may be ``[pages, page_size, ..., K]``.
        value: As the key, with a head size ``Kv`` of its own.
        attn_bias: One of `fmha.attn_bias`, or a tensor that broadcasts to ``[B, (G,) H, M, N]``:
            added to the scores or, if bool, True where a query may attend.
        p: The dropout probability. It always applies: pass 0 to evaluate.
        scale: By default ``K ** -0.5``.
        op: Forces a ``(forward, backward)`` pair, in which None is chosen as usual, or a backend.
        output_dtype: By default the query's, or bfloat16 for a float8 query.
        softcap: Turns a scaled score ``s`` into ``softcap * tanh(s / softcap)``, before the bias.
        score_mod: A function ``(score, batch, head, query, key) -> score`` of single elements, as
            in FlexAttention, after the softcap and before the bias. It may index other tensors,
            and is differentiable in them. The positions count within a sequence.
        alibi_slopes: ``[(G,) H]``, or that for each sequence. After the bias, the score of query
            ``i`` and key ``j`` of a sequence loses ``slope * abs(i + N - M - j)``.
        sinks: ``[(G,) H]``: one more score in each head's softmax, with a value of zero. It is not
            scaled or capped, counts in the LSE, and is differentiable.
        fp8_scale_shift: The coefficients of the key and of the value, from `quantize_fp8`.
        q_scale: For a float8 query, whose values are ``code * q_scale``: a number, a tensor with
            one for each head, or one that broadcasts to ``query.shape[:-1]``. By default 1.
        k_scale: The same for a float8 key, under a query of its dtype or a wider one.
        v_scale: The same for the value.
        scale_block: A scale may then have an entry on axis 1 for each block of so many tokens.
        precision: With "fp8", the forward may round wider inputs to float8, which is faster and
            errs by some percent. The gradients are those of a call without it.

    Returns:
        A contiguous tensor shaped as the query, with ``Kv`` last.

    Raises:
        ValueError: The arguments do not fit together, or a forced op cannot run them.
        NotImplementedError: No op can run them.
    """
    keywords: Any = None
    if not (softcap is score_mod is alibi_slopes is sinks is fp8_scale_shift is None):
        keywords = {"softcap": softcap, "alibi_slopes": alibi_slopes, "sinks": sinks}
        keywords.update(score_mod=score_mod, fp8_scale_shift=fp8_scale_shift)
    if not (q_scale is k_scale is v_scale is scale_block is precision is None):
        keywords = {**(keywords or {}), "q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
        keywords.update(scale_block=scale_block, precision=precision)
    return attend(query, key, value, attn_bias, p, scale, op, output_dtype, keywords)[0]


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | FwOpType | str | None = None,
    output_dtype: torch.dtype | None = None,
    fp8_scale_shift: ScaleShift | None = None,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    scale_block: int | None = None,
    precision: Precision | None = None,
    **scores: Unpack[Scores],
) -> Tensor:
    """`memory_efficient_attention` for inference: it records no graph, whatever its inputs."""
    keywords = _keywords(scores, fp8_scale_shift, q_scale, k_scale, v_scale, scale_block, precision)
    with torch.set_grad_enabled(False):
        return attend(query, key, value, attn_bias, p, scale, op, output_dtype, keywords)[0]


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | FwOpType | str | None = None,
    output_dtype: torch.dtype | None = None,
    fp8_scale_shift: ScaleShift | None = None,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    scale_block: int | None = None,
    precision: Precision | None = None,
    **scores: Unpack[Scores],
) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp, ``[B, (G,) H, M]``: what a manual backward call needs."""
    refuse_dropout(p, "memory_efficient_attention_forward_requires_grad")
    arguments = query, key, value, attn_bias, p, scale, op, output_dtype
    keywords = _keywords(scores, fp8_scale_shift, q_scale, k_scale, v_scale, scale_block, precision)
    return attend(*arguments, keywords, wants_lse=True)


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | FwOpType | str | None = None,
    output_dtype: torch.dtype | None = None,
    fp8_scale_shift: ScaleShift | None = None,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    scale_block: int | None = None,
    precision: Precision | None = None,
    keys_after: KeysAfter | None = None,
    **scores: Unpack[Scores],
) -> tuple[Tensor, Tensor]:
    """Attention over one chunk of the keys: an output and log-sum-exp for `merge_attentions`.

    Both are differentiable. The output is float32 by default, so that it is rounded only once.

    Args:
        keys_after: How many keys of the sequence follow this chunk: a number, or an integer tensor
            with one for each sequence. Required with `alibi_slopes`, whose distances it corrects.
    """
    refuse_dropout(p, "memory_efficient_attention_partial")
    after = checked_keys_after(keys_after, scores.get("alibi_slopes"), is_required=True)
    arguments = query, key, value, attn_bias, p, scale, op, output_dtype
    keywords = _keywords(scores, fp8_scale_shift, q_scale, k_scale, v_scale, scale_block, precision)
    return attend(*arguments, keywords, wants_lse=True, is_partial=True, keys_after=after)


def _keywords(
    scores: Any,
    fp8_scale_shift: ScaleShift | None,
    q_scale: Scale | None,
    k_scale: Scale | None,
    v_scale: Scale | None,
    scale_block: int | None,
    precision: Precision | None,
) -> Any:
    if fp8_scale_shift is q_scale is k_scale is v_scale is scale_block is precision is None:
        return scores
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    options = {"scale_block": scale_block, "precision": precision}
    return {**scores, "fp8_scale_shift": fp8_scale_shift, **scales, **options}
