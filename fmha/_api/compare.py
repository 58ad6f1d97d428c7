"""`compare`: every capable op on the caller's own inputs."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from typing_extensions import Unpack

from fmha._api import measure
from fmha._api.attention import memory_efficient_attention
from fmha._api.explain import explain
from fmha._call import autocast
from fmha._ops.base import AttentionOp, BwOpType, FwOpType
from fmha._ops.xformers import scaled
from fmha._ops.xformers.inputs import Inputs, bias_tensor, with_bias_tensor
from fmha._spec import float8
from fmha._spec.float8 import Precision, Scale
from fmha._spec.formats import ScaleShift, is_quantized
from fmha._spec.functions import ScoreFunction
from fmha._spec.geometry import is_expanded
from fmha._spec.scores import Scores
from fmha._spec.validation import check_types
from fmha.attn_bias._base import Bias
from fmha.backends import portable, reference
from fmha.dispatch import Decision, _registry, force
from fmha.dispatch._text import byte_size, table

Tensor = torch.Tensor
_Leaves = dict[str, Tensor]  # By the name of their gradient.
# Above this the float64 results come from the portable backend, which stores no score matrix.
_REFERENCE_BYTES = 2**30


@dataclass
class Measurement:
    """One backend's results, or the `reasons` why it has none."""

    backend: str
    forward: FwOpType | None = None
    backward: BwOpType | None = None
    reasons: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)  # The largest, for "out", "dq", ...
    # Where the products are in FP8: the output's error as a share of its L2 norm, and the most that
    # the op allows itself on normal inputs.
    l2_error: float | None = None
    l2_tolerance: float | None = None
    forward_ms: float | None = None
    total_ms: float | None = None  # Forward and backward.
    peak_bytes: int | None = None  # Above what was allocated before the call; results included.


@dataclass(repr=False)
class Comparison:
    """What `compare` found. Print it."""

    decision: Decision
    measurements: list[Measurement]

    def to_dict(self) -> dict[str, Any]:
        rows = [vars(row).copy() for row in self.measurements]
        for row in rows:
            row.update({key: row[key] and row[key].NAME for key in ("forward", "backward")})
        return {"decision": self.decision.to_dict(), "measurements": rows}

    def __repr__(self) -> str:
        lines = [f"On {self.decision.target}: {self.decision.call.line()}"]
        if ran := [row for row in self.measurements if not row.reasons]:
            times = ["forward"] + ["+ backward"] * (ran[0].total_ms is not None)
            rows = [["", *times, "peak memory", *ran[0].errors, ""]]
            for row in ran:
                mark = ">" if row.forward is self.decision.forward else " "
                cells = [f"{ms:.3f} ms" for ms in (row.forward_ms, row.total_ms) if ms is not None]
                cells.append("-" if row.peak_bytes is None else byte_size(row.peak_bytes))
                cells += ["-" if math.isnan(x) else f"{x:.1e}" for x in row.errors.values()]
                rows.append([f"{mark} {row.backend}", *cells, ""])
            lines += ["", *table(rows, right=range(1, len(rows[0])))]
            lines += ["", "  > is the dispatcher's choice. Errors are the largest against float64."]
            lines += [
                f"  {x.backend} has FP8 products. Its output errs by {x.l2_error:.1%} in L2; its "
                f"tolerance on normal inputs is {x.l2_tolerance:.1%}."
                for x in ran
                if x.l2_tolerance is not None
            ]
        if skipped := [row for row in self.measurements if row.reasons]:
            lines += ["", "Not run", *table([(x.backend, "\n".join(x.reasons)) for x in skipped])]
        return "\n".join(lines)


def compare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    needs_gradient: bool | None = None,
    repeats: int = 10,
    fp8_scale_shift: ScaleShift | None = None,
    q_scale: Scale | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    scale_block: int | None = None,
    precision: Precision | None = None,
    **scores: Unpack[Scores],
) -> Comparison:
    """Runs every capable backend on these inputs, for its error, time and peak memory.

    The inputs, their ``.grad`` and torch's generators are left alone. On a GPU it resets torch's
    peak-memory statistic. The gradients of a score function's tensors are ``dcaptured0`` and so on,
    in the order in which it reads them.

    Args:
        needs_gradient: Whether to run the backward too. By default, if an input requires grad.
        repeats: Each time is the median of up to this many runs; slow ops get fewer.
    """
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, not {repeats}.")
    modifiers: dict[str, Any] = dict(scores)
    modifiers.update(q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, scale_block=scale_block)
    modifiers.update(fp8_scale_shift=fp8_scale_shift, precision=precision)
    check_types(query, key, value)
    query, key, value, dtype, modifiers = scaled.unpacked(query, key, value, None, modifiers)
    modifiers["output_dtype"] = dtype
    if modifiers.get("score_mod") is not None:  # So that its tensors can be replaced by leaves.
        with torch.enable_grad():
            modifiers["score_mod"] = ScoreFunction.traced(modifiers["score_mod"], query.device)
    decision = explain(
        query, key, value, attn_bias, p, scale, **modifiers, needs_gradient=needs_gradient
    )
    if query.is_meta:
        raise ValueError("compare runs the ops, so it needs real tensors; explain takes meta ones.")
    trains = any(op._DIRECTION == "backward" for op, _ in decision.candidates)
    inputs = Inputs(*autocast.cast_inputs(query, key, value), attn_bias, p, scale)
    gpus = [query.device] if query.is_cuda else []
    with force(None), torch.random.fork_rng(gpus), torch.set_grad_enabled(trains):
        trial = _Trial(inputs, modifiers, trains)
        rows = [trial.measure(backend, repeats) for backend in _registry.backends()]
    return Comparison(decision, rows)


class _Trial:
    """Private leaves with the caller's strides, and one output gradient, for all the backends."""

    def __init__(self, inputs: Inputs, modifiers: dict[str, Any], trains: bool) -> None:
        self._inputs, self._modifiers, self._trains = inputs, modifiers, trains
        self._grad: Tensor | None = None
        leaves = {"dq": inputs.query, "dk": inputs.key, "dv": inputs.value}
        for name in "dk", "dv":
            if is_expanded(leaves[name]):
                leaves[name] = leaves[name].narrow(-2, 0, 1)
        self._function: ScoreFunction | None = modifiers.get("score_mod")
        captured = {} if self._function is None else self._function.tensors()
        for name, x in {"bias": bias_tensor(inputs.attn_bias), **modifiers, **captured}.items():
            if trains and isinstance(x, Tensor) and x.requires_grad:
                leaves[f"d{name}"] = x
        self._leaves = {
            name: x.detach().requires_grad_(trains and x.is_floating_point())
            for name, x in leaves.items()
        }
        oracle = explain(**self._arguments(self._leaves), op=reference)
        self._reference_fits = oracle.workspace_bytes <= _REFERENCE_BYTES

    def measure(self, backend: _registry.Backend, repeats: int) -> Measurement:
        if backend.forward is None:
            return Measurement(backend.name, reasons=["has no forward op"])
        decision = explain(**self._arguments(self._leaves), op=(backend.forward, backend.backward))
        row = Measurement(backend.name, decision.forward, decision.backward)
        if row.forward is None or (self._trains and row.backward is None):
            row.reasons = [reason for _, reasons in decision.passed_over for reason in reasons]
        elif row.forward is reference.FwOp and not self._reference_fits:
            row.reasons = [f"would need {byte_size(decision.workspace_bytes)} for the scores"]
        else:
            expected = self._expected
            try:
                self._fill(row, expected, repeats)
            except Exception as error:
                row.reasons = [f"failed with {type(error).__name__}: {error}"]
        return row

    def _fill(self, row: Measurement, expected: Sequence[Tensor], repeats: int) -> None:
        device, op = self._inputs.device, (row.forward, row.backward)
        found = self._seeded(self._leaves, op)
        results = zip(["out", *self._leaves], found, expected, strict=False)
        row.errors = {name: _largest_error(x, wanted) for name, x, wanted in results}
        if op[0] and (tolerance := op[0].ERROR_L2.get(self._inputs.query.dtype)):
            row.l2_error, row.l2_tolerance = measure.l2_error(found[0], expected[0]), tolerance
        del found, results
        if self._inputs.p and op[0] and op[0].DROPOUT_GENERATOR != reference.FwOp.DROPOUT_GENERATOR:
            row.errors = dict.fromkeys(row.errors, math.nan)  # It dropped other scores.
        run: Callable[[], object] = functools.partial(self._run, self._leaves, op)
        row.peak_bytes = measure.peak_bytes(run, device)
        if self._trains:
            row.total_ms = measure.milliseconds(run, device, repeats)
        with torch.no_grad():
            row.forward_ms = measure.milliseconds(run, device, repeats)

    @functools.cached_property
    def _expected(self) -> Sequence[Tensor]:
        query, key = self._inputs.query, self._inputs.key
        has_codes = is_quantized(key) or float8.is_float8(key)  # The op widens those itself.
        leaves = {
            name: x.detach().double().requires_grad_(self._trains)
            for name, x in self._leaves.items()
            if not (has_codes and name in ("dk", "dv"))
        }
        leaves = self._leaves | leaves
        if (scale := self._modifiers["q_scale"]) is not None:  # An op would round this product.
            scale = float8.broadcastable(
                float8.on_device("q_scale", scale, key.device), query.shape
            )
            by_row = float8.by_row(scale, query.shape[1], self._modifiers["scale_block"])
            leaves["dq"] = leaves["dq"] * by_row.unsqueeze(-1)
        oracle = reference if self._reference_fits else portable
        return self._seeded(leaves, (oracle.FwOp, oracle.BwOp), q_scale=None, output_dtype=None)

    def _seeded(self, leaves: _Leaves, op: AttentionOp, **changed: Any) -> Sequence[Tensor]:
        """From one seed, so that every op drops the same scores."""
        device = self._inputs.device
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        return self._run(leaves, op, **changed)

    def _run(self, leaves: _Leaves, op: AttentionOp, **changed: Any) -> Sequence[Tensor]:
        out = memory_efficient_attention(**self._arguments(leaves) | changed, op=op)
        if not out.requires_grad:
            return [out]
        if self._grad is None:
            self._grad = torch.randn_like(out).to(self._inputs.query.dtype)
        gradients = torch.autograd.grad(out, [*leaves.values()], self._grad.to(out.dtype))
        return [out.detach(), *gradients]

    def _arguments(self, leaves: _Leaves) -> dict[str, Any]:
        inputs = self._inputs
        bias = inputs.attn_bias
        if "dbias" in leaves:
            bias = with_bias_tensor(bias, leaves["dbias"])
        modifiers: Any = {name: leaves.get(f"d{name}", x) for name, x in self._modifiers.items()}
        if (function := self._function) is not None:
            own = [leaves.get(f"d{name}", x) for name, x in function.tensors().items()]
            modifiers["score_mod"] = function._replace(captured=tuple(own))
        return modifiers | {
            "query": leaves["dq"],
            "key": leaves["dk"].expand_as(inputs.key),
            "value": leaves["dv"].expand_as(inputs.value),
            "attn_bias": bias,
            "p": inputs.p,
            "scale": inputs.scale,
        }


def _largest_error(found: Tensor, expected: Tensor) -> float:
    error = (found.double() - expected).abs().max().item() if found.numel() else 0.0
    return math.inf if math.isnan(error) else error
