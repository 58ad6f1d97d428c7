"""A mask made of another interface's tensors of lengths, which a GPU's host never reads."""

from dataclasses import dataclass

import torch

from fmha._spec.mask import Band, Layout, LayoutForm, MaskSpec
from fmha._spec.memory import is_intercepted
from fmha._spec.problem import Tensors
from fmha._spec.sequences import check_sequences
from fmha.attn_bias._base import AttentionBias
from fmha.attn_bias._positions import kernel_ready


@dataclass(eq=False, slots=True)
class LaidOut(AttentionBias):
    """A `Layout` as its form and tensors, under a band. Rows after the last sequence give zeros.

    Whoever makes one checks the tensors: their shapes, their device, and that they hold integers.
    """

    band: Band | None
    form: LayoutForm
    tensors: Tensors

    def _band(self) -> Band | None:
        return self.band

    def _layout(self, queries: int, keys: int, device: torch.device) -> Layout | None:
        ready = {name: kernel_ready(x, device) for name, x in self.tensors.items()}
        layout = MaskSpec.of(None, self.form, ready).layout
        if layout is not None and device.type == "cpu" and not is_intercepted():
            check_sequences(layout, queries, keys)
        return layout
