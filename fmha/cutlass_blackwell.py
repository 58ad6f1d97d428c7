"""xFormers' ops for Blackwell, for which this release has no kernels.

Programs import them by name and ask `supports` before use, so they must exist and say no.
"""

from fmha._ops.base import AttentionBwOpBase, AttentionFwOpBase, AttentionOpBase
from fmha._ops.xformers.inputs import Inputs
from fmha._spec.target import CPU, Target


class _AbsentOp(AttentionOpBase):
    VERSION = "0.0.0"

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        return [
            "the cutlass_blackwell backend is not in this release of fmha, which has no kernel "
            "written for Blackwell; leave op unset, and the best of the others runs"
        ]

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        return cls.unavailable_reasons(CPU)


class FwOp(_AbsentOp, AttentionFwOpBase):
    NAME = "cutlass_blackwellF"


class BwOp(_AbsentOp, AttentionBwOpBase):
    NAME = "cutlass_blackwellB"
