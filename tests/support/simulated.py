"""The registered ops and, without a GPU, the native kernels that can run on a simulated one."""

import cases
import pytest
import warps_on_cpu
from gpu_on_cpu import SIMULATED_OPS

import fmha

_SIMULATED = [*((op, fmha.portable.BwOp) for op in SIMULATED_OPS), warps_on_cpu.simulated("sm86")]
every_op_or_its_simulation = pytest.mark.parametrize(
    "op", cases.OPS + ([] if cases.ON_GPU else _SIMULATED), ids=lambda op: op[0].NAME
)
