"""Split-K decoding in Triton, for NVIDIA and AMD GPUs. Triton is imported on first use."""

from fmha._ops.xformers.inputs import InputsFp8 as InputsFp8
from fmha.backends.triton_splitk._ops import FwOp as FwOp

_SPLITS = 1, 2, 4, 8, 16, 32, 48, 64, 72, 80, 96, 112, 128
FwOp_Map = {splits: FwOp.get_operator(splits) for splits in _SPLITS}
FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8 = (FwOp_Map[n] for n in (1, 2, 4, 8))
FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = (FwOp_Map[n] for n in (16, 32, 64, 128))
