"""Gives an op's results the shapes and the order of axes that the caller expects.

A result that a plan allocates is allocated in that form at once. Only the others need views.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from fmha._call.lowering import Lowering
from fmha._ops.draft import Draft, Form, Step
from fmha._spec.addressing import Operand, contiguous_strides
from fmha._spec.flat_heads import ROWS_OF, is_by_token, is_turned
from fmha._spec.problem import Tensors
from fmha._spec.request import HEADS_FIRST_CONTIGUOUS


@dataclass
class Presenter:
    lowering: Lowering
    shapes: dict[str, tuple[int, ...]]  # Of the results, in the standard form.
    given: Tensors  # The call's own. No step may keep them.
    second_pass: Step | None = None  # It works on that form.
    bias: tuple[tuple[int, ...], torch.dtype] | None = None  # The caller's, if it is trained.

    def wanted_out_strides(self) -> tuple[int, ...] | None:
        """Of ``[B, M, G, H, Kv]``, such that ``[B, G * H, M, Kv]`` is contiguous."""
        if self.lowering.request.axes != HEADS_FIRST_CONTIGUOUS or self.second_pass:
            return None
        batch, rows, groups, heads, size = self.shapes["out"]
        by_batch, by_group, by_head, by_row, _ = contiguous_strides(
            (batch, groups, heads, rows, size)
        )
        return by_batch, by_row, by_group, by_head, 1

    def steps(self, draft: Draft) -> list[Step]:
        """Those of the draft, and any that its results then need."""
        buffers = [] if self.second_pass else [draft.operands[x] for x in draft.allocated]
        forms = {x.name: form for x in buffers if x.name in self.shapes and (form := self._form(x))}
        late = {name: draft.view(name) for name in self.shapes.keys() - forms}
        if self.second_pass is None:
            return draft.steps(forms) + self._to_caller(late)
        restore, shapes = self.lowering.geometry.restore, self.shapes

        def to_standard(tensors: Tensors) -> None:
            for name, view in late.items():
                tensors[name] = restore(name, view(tensors), shapes[name])

        return [*draft.steps(), to_standard, *self.steps_from_standard()]

    def steps_from_standard(self) -> list[Step]:
        """For results that are in the standard form already."""
        views = {name: operator.itemgetter(name) for name in self.shapes}
        return [*filter(None, [self.second_pass]), *self._to_caller(views)]

    def _to_caller(self, views: Mapping[str, Callable[[Tensors], torch.Tensor]]) -> list[Step]:
        axes, restore, bias = self.lowering.request.axes, self.lowering.geometry.restore, self.bias
        results = []
        for name, view in views.items():
            results.append((name, view, self._unturned(name), is_turned(name, axes)))

        def present(tensors: Tensors) -> None:
            for name, view, shape, turns in results:
                x = view(tensors)
                x = x if x.shape == shape else restore(name, x, shape)
                if turns:
                    x = x.transpose(1, 2)
                    x = x.contiguous() if name == "out" and axes == HEADS_FIRST_CONTIGUOUS else x
                elif name == "dbias" and bias is not None:
                    x = x.reshape(bias[0]).to(bias[1])
                # Autograd forbids some updates in place to a view.
                tensors[name] = x.detach() if x._is_view() else x

        return [present] if results else []

    def _unturned(self, name: str) -> tuple[int, ...]:
        """The caller's shape of a result, but with the length before the heads."""
        shape, axes = self.shapes[name], self.lowering.request.axes
        if not axes or name not in ROWS_OF:
            return shape
        rows = self.given[ROWS_OF[name]].shape[:-2] if is_by_token(name, axes) else shape[:2]
        return *rows, shape[2] * shape[3], shape[4]

    def _form(self, buffer: Operand) -> Form | None:
        """How the caller sees the buffer's memory; None if the result takes a sum or a copy."""
        shape, axes = self._unturned(buffer.name), self.lowering.request.axes
        if math.prod(shape) != math.prod(buffer.shape):
            return None
        if self.bias is not None and buffer.name == "dbias":
            shape, dtype = self.bias
            return (shape, contiguous_strides(shape)) if dtype == buffer.dtype else None
        if not is_turned(buffer.name, axes):
            return shape, contiguous_strides(shape)
        batch, rows, heads, size = shape
        shape = batch, heads, rows, size
        if buffer.strides != contiguous_strides(buffer.shape) or 1 in (rows, heads):
            return shape, contiguous_strides(shape)
        if buffer.name == "out" and axes == HEADS_FIRST_CONTIGUOUS:
            return None
        return shape, (rows * heads * size, size, heads * size, 1)
