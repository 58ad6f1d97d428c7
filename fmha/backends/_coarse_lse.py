"""Guards a backward kernel that takes its weights from the float32 LSE alone.

A weight is ``exp(score - lse)``, so the rounding of a large LSE scales a whole row's gradients, and
at last overflows them. Our own kernels count such rows again. Another library's cannot be made to.
"""

from collections.abc import Callable

import torch

from fmha._spec.problem import BackwardInputs, Problem, ProblemGradients
from fmha.backends import portable

Backward = Callable[[Problem, BackwardInputs], ProblemGradients]

# From these on, the LSE's rounding shows beside that of a weight of the dtype.
_COARSE = {torch.float32: 2.0**8, torch.float16: 2.0**10, torch.bfloat16: 2.0**13}
_USELESS = 2.0**17  # It scales gradients by some percent.


def guarded(kernel: Backward, problem: Problem, saved: BackwardInputs) -> ProblemGradients:
    """The kernel's gradients, or `portable`'s if an LSE is coarse.

    `portable` cannot repeat another library's dropout, and a CUDA graph cannot ask the host. There
    a row whose LSE is useless gets NaN, so that no wrong number passes for a right one.
    """
    lse = saved.lse
    sizes = lse.nan_to_num(posinf=0.0, neginf=0.0).abs_()
    if problem.p or lse.is_meta or (lse.is_cuda and torch.cuda.is_current_stream_capturing()):
        return kernel(problem, saved._replace(lse=lse.masked_fill(sizes >= _USELESS, torch.nan)))
    largest = sizes.max().to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(lse.device).record_event() if lse.is_cuda else None
    gradients = kernel(problem, saved)  # It keeps the GPU busy while the host waits.
    if copied is not None:
        copied.synchronize()
    return gradients if largest < _COARSE[problem.q.dtype] else portable.BwOp.run(problem, saved)
