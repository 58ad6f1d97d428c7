"""Attention from its definition, and the rule by which an op's results are judged.

Nothing here uses the lowering or a backend: masks enter through `materialize` alone.
"""

import torch

from fmha import attn_bias

# The rounding floor, in units of the dtype's eps times a result's magnitude. Half-precision kernels
# sum in float32 and round once. Wider types also round at every step of their sums.
FLOOR = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 8, torch.float64: 32}
PAGED = (attn_bias.PagedBlockDiagonalPaddedKeysMask, attn_bias.PagedBlockDiagonalGappyKeysMask)


def bias_tensor(bias):
    """The tensor that a bias is or holds, if any."""
    if isinstance(bias, attn_bias.MaskedBias):
        return bias.bias
    return bias if isinstance(bias, torch.Tensor) else getattr(bias, "_bias", None)


def innermost(bias):
    return innermost(bias.base) if isinstance(bias, attn_bias.MaskedBias) else bias


def sequences(bias):
    """For each sequence of a variable-length bias, its query rows and its key rows in order."""
    spans = zip(bias.q_seqinfo.intervals(), bias.k_seqinfo.intervals(), strict=True)
    for s, (queries, keys) in enumerate(spans):
        rows = torch.arange(*keys)
        if isinstance(bias, PAGED):
            if isinstance(bias, attn_bias.PagedBlockDiagonalPaddedKeysMask):
                rows = rows - keys[0]
            size = bias.page_size
            rows = bias.block_tables.cpu()[s, rows // size] * size + rows % size
        yield slice(*queries), rows


def additive(bias, tensor, scores):
    """What `bias` adds to `scores`, with `tensor` standing in for its own."""
    queries, keys = scores.shape[-2:]
    total = scores.new_zeros(queries, keys)
    if isinstance(bias, attn_bias.LowerTriangularMaskWithTensorBias):
        bias = attn_bias.LowerTriangularMask()
    if isinstance(bias, attn_bias.MaskedBias):
        mask = bias.mask != 0 if isinstance(bias.mask, torch.Tensor) else bias.mask
        total = sum(additive(part, bias_tensor(part), scores) for part in (mask, bias.base))
    elif isinstance(bias, PAGED):
        width = bias.block_tables.numel() * bias.page_size
        total = bias.materialize((queries, width), scores.dtype, scores.device)
        total = torch.nn.functional.pad(total, (0, keys - total.shape[-1]), value=-torch.inf)
    elif isinstance(bias, attn_bias.AttentionBias):
        total = bias.materialize(scores.shape, scores.dtype, scores.device)
    if tensor is None:
        return total
    return torch.where(tensor, total, -torch.inf) if tensor.dtype == torch.bool else total + tensor


def alibi(slopes, bias, scores):
    """What the slopes subtract from `scores`."""

    def distances(queries, keys):
        i, j = (torch.arange(n, device=scores.device) for n in (queries, keys))
        return (i[:, None] + keys - queries - j).abs()

    slopes = slopes.to(torch.promote_types(scores.dtype, torch.float32))
    slopes, bias = slopes.reshape(-1, *scores.shape[1:-2], 1, 1), innermost(bias)
    if not isinstance(bias, attn_bias.VARLEN_BIASES):
        return slopes * distances(*scores.shape[-2:])
    total = slopes.new_zeros(scores.shape)
    for s, (queries, rows) in enumerate(sequences(bias)):
        block = distances(queries.stop - queries.start, len(rows))
        total[0][..., queries, rows.to(scores.device)] = slopes[s % len(slopes)] * block
    return total


def by_function(score_mod, bias, scores, hidden):
    """The function at each visible score. A hidden one counts as the first of its sequence."""
    zeros = torch.zeros(scores.shape, dtype=torch.int64, device=scores.device)
    batch, *_, query, key = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    head = torch.arange(scores.shape[1:-2].numel()).view(*scores.shape[1:-2], 1, 1)
    if isinstance(bias := innermost(bias), attn_bias.VARLEN_BIASES):
        batch, query, key = torch.zeros(3, *scores.shape[-2:], dtype=torch.int64)
        for s, (queries, rows) in enumerate(sequences(bias)):
            batch[queries], key[queries, rows] = s, torch.arange(len(rows))
            query[queries] = torch.arange(queries.stop - queries.start)[:, None]
    batch, head, query, key = (zeros + x.to(zeros) for x in (batch, head, query, key))
    wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
    found = score_mod(wide, batch, head, query.masked_fill(hidden, 0), key.masked_fill(hidden, 0))
    return found.to(scores.dtype).expand_as(scores)


def scores_and_terms(
    q, k, bias=None, scale=None, tensor=None, softcap=None, score_mod=None, alibi_slopes=None
):
    """The scores, and what is added to them: -inf where they are hidden."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = (q.movedim(1, -2) @ k.movedim(1, -1)) * scale
    added = additive(bias, bias_tensor(bias) if tensor is None else tensor, scores)
    if alibi_slopes is not None:
        added = added - alibi(alibi_slopes, bias, scores)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if score_mod is not None:
        scores = by_function(score_mod, bias, scores, added == -torch.inf)
        added = torch.where(scores == -torch.inf, -torch.inf, added)
    return scores, added


def _with_sinks(scores, added, v, sinks):
    """A sink is one more key, with a fixed score and a value of zero."""
    if sinks is not None:
        column = sinks.to(scores.dtype).reshape(*scores.shape[1:-2], 1, 1)
        scores = torch.cat([scores, column.expand(*scores.shape[:-1], 1)], -1)
        added = torch.nn.functional.pad(added, (0, 1))
        v = torch.cat([v, v.new_zeros(v.shape[0], 1, *v.shape[2:])], 1)
    return scores, added, v


def attention(
    q, k, v, bias=None, scale=None, *, tensor=None, factors=None, normalise=True, **modifiers
):
    """Output and LSE in plain PyTorch, in the inputs' dtype. `factors` are dropout's.

    Without `normalise`, gradients leave out the term that the softmax's denominator subtracts.
    """
    sinks = modifiers.pop("sinks", None)
    scores, added = scores_and_terms(q, k, bias, scale, tensor, **modifiers)
    scores, added, v = _with_sinks(scores, added, v, sinks)
    empty = (added == -torch.inf).all(-1, keepdim=True)
    # A finite float32 bias must not overflow float16: its row would be NaN, and count for nothing.
    if scores.dtype == torch.float16:
        added = added.where(added.isinf(), added.clamp(min=torch.finfo(scores.dtype).min))
    scores = (scores + added.to(scores.dtype)).masked_fill(empty, 0)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = scores.softmax(-1) if normalise else (scores - lse.detach()).exp()
    weights = weights.masked_fill(empty, 0)
    if factors is not None:
        factors = torch.nn.functional.pad(factors, (0, weights.shape[-1] - factors.shape[-1]))
        weights = weights * factors.to(weights.dtype)
    out = (weights @ v.movedim(1, -2)).movedim(-2, 1)
    lse = lse.masked_fill(empty, -torch.inf).squeeze(-1)
    return out, lse[:, None] if q.ndim == 3 else lse


def evaluate(dtype, q, k, v, bias, grad_out, grad_lse=None, **options):
    """By name: output, LSE and, given `grad_out`, the gradients; computed in `dtype`."""
    tensor = bias_tensor(bias)
    leaves = {"dq": q, "dk": k, "dv": v}
    if tensor is not None and tensor.requires_grad:
        leaves["dbias"] = tensor
    if (sinks := options.get("sinks")) is not None and sinks.requires_grad:
        leaves["dsinks"] = sinks
    # Tests put NaN in key rows that no sequence owns.
    leaves = {
        name: x.detach().nan_to_num(0.0, 0.0, -torch.inf).to(dtype).requires_grad_()
        for name, x in leaves.items()
    }
    q, k, v = leaves["dq"], leaves["dk"], leaves["dv"]
    if "dsinks" in leaves:
        options["sinks"] = leaves["dsinks"]
    if trained := getattr(function := options.get("score_mod"), "trained", None):
        wide = torch.promote_types(dtype, torch.float32)
        leaves |= {name: x.detach().to(wide).requires_grad_() for name, x in trained.items()}
        tensors = (leaves.get(f"dcaptured{i}", x) for i, x in enumerate(function.tensors))
        options["score_mod"] = function._replace(tensors=tuple(tensors))
    out, lse = attention(q, k, v, bias, tensor=leaves.get("dbias"), **options)
    results = {"out": out.detach(), "lse": lse.detach()}
    if grad_out is not None:
        outputs, grads = [out], [grad_out.to(dtype)]
        if grad_lse is not None:
            outputs, grads = [out, lse], [*grads, grad_lse.to(dtype)]
        results |= zip(leaves, torch.autograd.grad(outputs, [*leaves.values()], grads), strict=True)
    return results


def largest(x):
    finite = x[x.isfinite()]
    return finite.abs().max().item() if finite.numel() else 0.0


def rounding_of_saved_results(q, k, v, bias, grad_out, **options):
    """By name, the error that a gradient inherits from the output and LSE being stored rounded.

    In a call of some size, the floor covers it. In a single row, ``grad_out . out`` may cancel by
    chance and leave a floor far below the rounding of that sum's terms.
    """
    terms = evaluate(torch.float64, q, k, v, bias, grad_out, normalise=False, **options)
    lse = terms.pop("lse")
    sizes = (grad_out * terms.pop("out")).norm(dim=-1).movedim(1, -1).reshape(lse.shape)
    by_output = evaluate(torch.float64, q, k, v, bias, 0 * grad_out, sizes, **options)
    lse_error = torch.finfo(torch.promote_types(q.dtype, torch.float32)).eps * largest(lse)
    output_error = FLOOR[q.dtype] * torch.finfo(q.dtype).eps
    return {
        name: output_error * largest(by_output[name]) + lse_error * largest(term)
        for name, term in terms.items()
    }


def assert_as_near(found, plain, exact, dtype):
    """The rule of `assert_accurate` for any result, given plain PyTorch's and float64's."""
    assert found.shape == exact.shape and torch.equal(found.isfinite(), exact.isfinite())
    floor = FLOOR[dtype] * torch.finfo(dtype).eps * largest(exact)
    assert largest(found - exact) <= 2 * largest(plain - exact) + floor


def assert_accurate(
    results, q, k, v, bias=None, grad_out=None, grad_lse=None, *, inherited=None, **options
):
    """Each result errs at most twice as much as plain PyTorch, plus a rounding floor.

    `results` maps some of out, lse, dq, dk, dv, dbias, dsinks and a function's `trained` to
    tensors. `inherited` is from `rounding_of_saved_results`.
    """
    inputs = q, k, v, bias, grad_out, grad_lse
    exact = evaluate(torch.float64, *inputs, **options)
    plain = evaluate(q.dtype, *inputs, **options)
    # A gradient is a difference of two sums. Rounding goes by their size, even where they cancel.
    terms = evaluate(torch.float64, *inputs, normalise=False, **options)
    failures = []
    for name, result in results.items():
        expected = exact[name]
        assert result.shape == expected.shape, name
        result = result.detach().double()
        wrong = (result != expected) & ~(result.isfinite() & expected.isfinite())
        assert not wrong.any(), f"{name} is {result[wrong][0]} at {wrong.nonzero()[0].tolist()}"
        magnitude = max(largest(expected), largest(terms[name]))
        if name == "dsinks":  # A few sums over all rows, which may happen to cancel.
            magnitude = max(magnitude, largest((grad_out * exact["out"]).norm()))
        floor = FLOOR[q.dtype] * torch.finfo(q.dtype).eps * magnitude
        if name.startswith(("dbias", "dsinks", "dcaptured")):  # In a dtype that may be narrower.
            floor = max(floor, torch.finfo(results[name].dtype).eps * largest(expected))
        allowed = 2 * largest(plain[name].double() - expected) + floor
        allowed += inherited.get(name, 0) if inherited else 0
        error = (result - expected).nan_to_num(0.0).abs()
        if largest(error) > allowed:
            where = (error == error.max()).nonzero()[0].tolist()
            failures.append(f"{name} errs by {largest(error):.3g} > {allowed:.3g} at {where}")
    assert not failures, "; ".join(failures)
