"""The draft of a plan, to which an op adds its steps.

A step is a function of a call's tensors, which it finds by name in a dictionary and may add to.
The draft is made from one call, the example. Its steps then serve every call with the same shapes,
strides, dtypes, alignments and options, so they must not hold on to the example's tensors.

A kernel needs only addresses. So at run time a name may hold a stand-in: a tensor at the right
address, but in the caller's shape. A step that needs more takes a `view`.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fmha._spec.addressing import VECTOR, Operand, contiguous_copy, contiguous_strides, is_readable
from fmha._spec.mask import LAYOUT_TENSORS
from fmha._spec.problem import BackwardInputs, Problem, Tensors
from fmha._spec.target import Target

Tensor = torch.Tensor
Step = Callable[[Tensors], None]
Form = tuple[tuple[int, ...], tuple[int, ...]]  # A shape and strides.
# As `as_strided`, but what torch.compile's own graphs use: quicker, and no view to autograd.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Makes uninitialised tensors. `device` must be current when it is called."""
    # What torch.compile's own graphs allocate with: it skips the dispatcher and keeps the GIL.
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if direct is None:
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    return functools.partial(direct, tuple(shape), strides, dtype)


class Draft:
    allocator = staticmethod(allocator)

    def __init__(
        self, problem: Problem, target: Target, saved: BackwardInputs | None = None
    ) -> None:
        self.problem, self.target, self.device = problem, target, problem.q.device
        self._value_dim = problem.v.shape[-1]
        self.needs_bias_grad = saved is not None and saved.needs_bias_grad
        results = {} if saved is None else saved._asdict()
        # The example's inputs. `operands` describes these, and the buffers too.
        self.examples = problem.tensors() | {n: x for n, x in results.items() if torch.is_tensor(x)}
        self.operands = {name: Operand.of(name, x) for name, x in self.examples.items()}
        for name in self.operands.keys() & LAYOUT_TENSORS:  # No kernel is to be compiled for that.
            self.operands[name] = self.operands[name]._replace(is_aligned=False)
        self.stand_ins: set[str] = set()
        self.allocated: set[str] = set()  # The buffers that no later step replaces.
        # Strides of the output that would save the caller a copy.
        self.wanted_out_strides: tuple[int, ...] | None = None
        # For a step that can serve other key lengths, a function from their axis to its twin.
        self.for_any_length: dict[Step, Callable[[int], Step]] = {}
        self.is_tied_to_length = False
        self._steps: list[Step | list[tuple[Operand, bool]]] = []

    def then(self, step: Step) -> None:
        self._steps.append(step)

    def view(self, name: str) -> Callable[[Tensors], Tensor]:
        """A function that gives the tensor of this name, as `operands` describes it now."""
        if name not in self.stand_ins:
            return operator.itemgetter(name)
        shape, strides = map(tuple, self.operands[name][1:3])
        return lambda tensors: reinterpret(tensors[name], shape, strides)

    def derive(self, make: Callable[..., Mapping[str, Any]], *names: str) -> None:
        """Adds a step that replaces the inputs of these names by those that `make` gives for them.

        It also runs now, so that what follows is planned for its results.
        """
        views = [self.view(name) for name in names]
        self.then(lambda tensors: tensors.update(make(*[view(tensors) for view in views])))
        made = make(*map(self.examples.pop, names))
        self.examples.update(made)
        for name in names:
            del self.operands[name]
        self.operands.update({name: Operand.of(name, x) for name, x in made.items()})
        self.stand_ins -= {*names, *made}
        self.is_tied_to_length |= "k" in names or "v" in names
        self.problem = self.problem.with_tensors(self.examples)

    def prepare(self, name: str, change: Callable[[Tensor], Tensor]) -> None:
        """`derive`, for one input."""
        self.derive(lambda x: {name: change(x)}, name)

    def make_readable(self, *names: str, vector: int = VECTOR) -> None:
        """Has those inputs copied that a kernel which loads `vector` elements cannot read."""
        for name in names:
            if not is_readable(self.examples[name], vector):
                self.prepare(name, contiguous_copy)

    def make_dense(self, name: str, dtype: torch.dtype) -> None:
        x = self.examples.get(name)
        if x is not None and not (x.dtype == dtype and x.is_contiguous()):
            self.prepare(name, lambda x: x.to(dtype).contiguous())

    def cast(self, name: str, dtype: torch.dtype) -> None:
        if self.examples[name].dtype != dtype:
            self.prepare(name, lambda x: x.to(dtype))

    def allocate(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        zeroed: bool = False,
        strides: tuple[int, ...] | None = None,
    ) -> Operand:
        """Adds a buffer, by default contiguous, that each call gets anew."""
        buffer = Operand(name, tuple(shape), strides or contiguous_strides(shape), dtype)
        last = self._steps[-1] if self._steps else None
        if not isinstance(last, list):
            self._steps.append(last := [])
        last.append((buffer, zeroed))
        self.operands[name] = buffer
        self.stand_ins.add(name)
        self.allocated.add(name)
        return buffer

    def allocate_results(self, value_dim: int, *, any_strides: bool = False) -> None:
        """The "out" and "lse" of a forward. With `any_strides`, the kernel takes those of "out"."""
        batch, queries, groups, heads, _ = self.problem.q.shape
        is_exact = any_strides and value_dim == self._value_dim  # Not padded.
        strides = self.wanted_out_strides if is_exact else None
        shape = batch, queries, groups, heads, value_dim
        self.allocate("out", shape, self.problem.out_dtype, strides=strides)
        if self.problem.wants_lse:
            self.allocate("lse", (batch, groups, heads, queries), torch.float32)

    def finish(self, name: str, make: Callable[..., Tensor], *sources: str) -> None:
        """Adds a step that makes a result from `sources`, by default from that result itself."""
        views = [self.view(source) for source in sources or (name,)]

        def step(tensors: Tensors) -> None:
            tensors[name] = make(*[view(tensors) for view in views])

        self.then(step)
        self.operands.pop(name, None)
        self.stand_ins.discard(name)
        self.allocated.discard(name)

    def finish_as(self, name: str, dtype: torch.dtype) -> None:
        if self.operands[name].dtype != dtype:
            self.finish(name, lambda x: x.to(dtype))

    def release(self, name: str) -> None:
        """Frees a buffer before the steps that follow allocate theirs."""
        self.then(lambda tensors: tensors.pop(name))
        del self.operands[name]
        self.allocated.discard(name)

    def steps(self, forms: Mapping[str, Form] = {}) -> list[Step]:
        """A buffer that is named in `forms` is allocated with that shape and those strides."""
        return [self._allocating(x, forms) if isinstance(x, list) else x for x in self._steps]

    def run_once(self, tensors: Tensors) -> Tensors:
        """Runs the steps on the tensors that the draft was made from."""
        for step in self.steps():
            step(tensors)
        return tensors

    def _allocating(self, buffers: list[tuple[Operand, bool]], forms: Mapping[str, Form]) -> Step:
        makers = [
            (x.name, self.allocator(*forms.get(x.name, (x.shape, x.strides)), x.dtype, self.device))
            for x, _ in buffers
        ]
        zeroed = [x.name for x, is_zeroed in buffers if is_zeroed]

        def allocate(tensors: Tensors) -> None:
            for name, make in makers:
                tensors[name] = make()
            for name in zeroed:
                tensors[name].zero_()

        return allocate
