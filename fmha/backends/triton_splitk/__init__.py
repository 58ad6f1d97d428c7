"""Split-K decoding in Triton, for NVIDIA and AMD GPUs. Triton is imported on first use."""

from fmha._core.inputs import InputsFp8
from fmha.backends.triton_splitk._ops import FwOp

FwOp_Map = {
    splits: FwOp.get_operator(splits)
    for splits in (1, 2, 4, 8, 16, 32, 48, 64, 72, 80, 96, 112, 128)
}
FwOp_S1 = FwOp_Map[1]
FwOp_S2 = FwOp_Map[2]
FwOp_S4 = FwOp_Map[4]
FwOp_S8 = FwOp_Map[8]
FwOp_S16 = FwOp_Map[16]
FwOp_S32 = FwOp_Map[32]
FwOp_S64 = FwOp_Map[64]
FwOp_S128 = FwOp_Map[128]

__all__ = [
    "FwOp",
    "FwOp_Map",
    "FwOp_S1",
    "FwOp_S2",
    "FwOp_S4",
    "FwOp_S8",
    "FwOp_S16",
    "FwOp_S32",
    "FwOp_S64",
    "FwOp_S128",
    "InputsFp8",
]
