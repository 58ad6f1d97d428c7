"""The compiled variants: which one serves a call, and the source that instantiates it."""

import enum
import functools
from typing import NamedTuple

import torch

from fmha._spec.formats import dtype_name
from fmha.backends._native_functions import Function, with_function
from fmha.backends._native_training import ScoreKind
from fmha.backends.cutlass._machine import WGMMA_ELEMENTS, Machine, Needs
from fmha.backends.cutlass._sm90.variants import MAX_HEAD, UNIT_PREFIX
from fmha.native._compile import Unit
from fmha.native._source import Entry, unit_of

VALUE_DIM = 512
HEAD_SIZES = (512, VALUE_DIM), (576, VALUE_DIM)


class Pairing(enum.IntEnum):
    """As in csrc/cuda/sm90/wide/layout.cuh. A unit has an entry for each that it takes."""

    ALONE = 0
    BY_ROWS = 1
    BY_KEYS = 2


class Variant(NamedTuple):
    """Everything that is fixed at compile time. Softcap, ALiBi and latent values are not."""

    dtype: torch.dtype
    key_dim: int
    cache: bool
    function: Function | None = None

    @property
    def scores(self) -> ScoreKind:
        return ScoreKind.PLAIN

    def forward_unit(self) -> Unit:
        return _unit(self)


def variant_for(needs: Needs, machine: Machine) -> Variant | None:
    key_dim, value_dim = needs.sizes
    size = min((size for size, _ in HEAD_SIZES if size >= key_dim), default=None)
    if size is None or value_dim > VALUE_DIM or max(needs.sizes) <= MAX_HEAD:
        return None
    is_plain = not (needs.dropout or needs.has_mask_tensors) and needs.has_countable_places
    fits = machine.has_wgmma and needs.dtype in WGMMA_ELEMENTS and is_plain
    return Variant(needs.dtype, size, needs.cache, needs.function) if fits else None


@functools.cache
def _unit(variant: Variant) -> Unit:
    constants = {"key_dim": variant.key_dim, "cache": variant.cache}
    element, header = WGMMA_ELEMENTS[variant.dtype], "sm90/wide/kernel.cuh"
    name = f"{UNIT_PREFIX}-wide-forward-{dtype_name(variant.dtype)}-k{variant.key_dim}-v{VALUE_DIM}"
    entries = [
        Entry(header, "sm90::wide::run<{}>", element, constants | {"pairing": int(pairing)})
        for pairing in Pairing
        if not (variant.cache and pairing is Pairing.BY_KEYS)
    ]
    return with_function(unit_of(name + "-cache" * variant.cache, "90a", entries), variant.function)
