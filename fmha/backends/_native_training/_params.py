"""Fills the structs of csrc/include/fmha_params.h."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import torch

from fmha._core import dropout
from fmha._core.mask import Band, Layout, MaskPart
from fmha._core.problem import Problem
from fmha.backends._native_training._extras import Fields, ScoreKind, is_sparse, score_kind

# Lengths and window reaches stay below this, so that kernels can add any three in 32 bits.
MAX_LENGTH = 1 << 29


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Strides(ctypes.Structure):
    _fields_ = _fields(ctypes.c_int64, "batch row group head")


class ScoreStrides(ctypes.Structure):
    _fields_ = _fields(ctypes.c_int64, "batch row group head column")


class ProblemStruct(ctypes.Structure):
    _fields_ = (
        *_fields(Strides, "q k v out grad_out"),
        ("bias", ScoreStrides),
        *_fields(Strides, "grad_key_bias cells by_query by_key ranges range_bounds range_reach"),
        *_fields(ctypes.c_int32, "range_count bias_is_float32 alibi_sequence_stride"),
        ("softcap", ctypes.c_float),
        *_fields(ctypes.c_int32, "device multiprocessors batch queries keys groups heads"),
        *_fields(ctypes.c_int32, "key_dim value_dim sequences max_queries max_keys"),
        *_fields(ctypes.c_int32, "window_left window_right bottom_right"),
        ("scale", ctypes.c_float),
        ("dropout_threshold", ctypes.c_uint32),
        ("keep_scale", ctypes.c_float),
        *_fields(ctypes.c_int32, "out_is_float32 drain_tiles batch_fastest deterministic"),
        *_fields(ctypes.c_int32, "query_splits accumulate_dkv head_by_head query_tiles"),
        *_fields(ctypes.c_int32, "key_splits grad_bias_summed grad_bias_splits"),
        *_fields(ctypes.c_int32, "accumulate_grad_bias query_limit key_limit"),
    )


class Signature(NamedTuple):
    """All of a problem but its addresses and strides: the key under which a launch is planned."""

    batch: int
    queries: int
    groups: int
    heads: int
    key_dim: int
    keys: int
    value_dim: int
    layout: MaskPart | None
    sequences: int
    max_queries: int
    max_keys: int
    band: Band | None
    dtype: torch.dtype
    scale: float
    p: float
    scores: ScoreKind
    sparse: bool

    @staticmethod
    def of(problem: Problem) -> Signature:
        batch, queries, groups, heads, key_dim = problem.q.shape
        _, keys, _, value_dim = problem.v.shape
        layout = problem.mask.layout
        if layout is None:
            lengths: tuple[MaskPart | None, int, int, int] = (None, batch, queries, keys)
        else:
            lengths = (layout.kind, layout.num_sequences, layout.max_q, layout.max_k)
        return Signature(
            *(batch, queries, groups, heads, key_dim, keys, value_dim),
            *lengths,
            *(problem.mask.band, problem.q.dtype, problem.scale, problem.p),
            *(score_kind(problem), is_sparse(problem.mask)),
        )


def problem_struct(
    call: Signature, device: int, extras: Fields = (), **strides: tuple[int, ...]
) -> ProblemStruct:
    """The fields that forward and backward share."""
    left, right, bottom_right = call.band or Band(None, None, False)
    threshold = dropout.threshold(call.p)
    struct = ProblemStruct(
        device=device,
        multiprocessors=torch.cuda.get_device_properties(device).multi_processor_count,
        window_left=-1 if left is None or left >= MAX_LENGTH else left,
        window_right=-1 if right is None or right >= MAX_LENGTH else right,
        bottom_right=bottom_right,
        # The kernels compare in 16 bits, so dropping everything is done by the scale.
        dropout_threshold=min(threshold, 0xFFFF),
        keep_scale=dropout.keep_scale(call.p) if threshold <= 0xFFFF else 0.0,
        key_limit=call.max_keys if call.layout is MaskPart.PADDED else 0,
    )
    shared = (
        "batch queries keys groups heads key_dim value_dim sequences max_queries max_keys scale"
    )
    for name in shared.split():
        setattr(struct, name, getattr(call, name))
    for name, value in (*strides.items(), *extras):
        setattr(struct, name, value)
    return struct


def bound_limits(call: Signature) -> Fields:
    """For a grid that is sized by the layout's bounds: a longer sequence then counts as broken."""
    return ("query_limit", max(call.max_queries, 1)), ("key_limit", max(call.max_keys, 1))


def mask_addresses(problem: Problem) -> tuple[int, int, int, int]:
    """The fields of ``fmha_buffers`` from ``q_start`` to ``seed``."""
    return sequence_addresses(problem.mask.layout, problem.seed)


def sequence_addresses(
    layout: Layout | None, seed: torch.Tensor | None
) -> tuple[int, int, int, int]:
    if layout is None:
        return 0, 0, 0, 0 if seed is None else seed.data_ptr()
    k_len = None if layout.kind is MaskPart.PACKED else layout.k_len
    return address(layout.q_start), address(layout.k_start), address(k_len), address(seed)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
