"""`cutlass` held to one family of kernels: on this GPU, or without one on a simulated Hopper."""

import contextlib
import functools
import shutil
from unittest import mock

import cases
import pytest
import warps_on_cpu

import fmha
from fmha._spec.target import target_of
from fmha.backends import _division
from fmha.backends.cutlass import _families
from fmha.backends.cutlass._sm90 import forward

FAMILIES = {
    "hopper": _families.HOPPER,
    "hopper-wide": _families.HOPPER_WIDE,
    "mma-sync": _families.MMA_SYNC,
    "short-keys": _families.SHORT_KEYS,
}


@functools.cache
def held_to(name):
    """A forward and a backward op. Calls that the family does not serve go their usual way."""
    ops = fmha.MemoryEfficientAttentionCutlassOp if cases.ON_GPU else warps_on_cpu.simulated("sm90")
    if not (ops in cases.OPS if cases.ON_GPU else shutil.which("g++")):
        pytest.skip("needs an NVIDIA GPU and nvcc, or else g++")
    if name.startswith("hopper") and not ops[0]._machine(target_of(cases.DEVICE)).has_wgmma:
        pytest.skip("needs a Hopper GPU")

    class Held:
        @classmethod
        def _choice(cls, problem, target, direction=""):
            machine, direction = cls._machine(target), direction or cls._DIRECTION
            own = _families.fastest([FAMILIES[name]], problem, machine, direction)
            return own or super()._choice(problem, target, direction)

    return tuple(type(op)(op.__name__, (Held, op), {"NAME": name + op.NAME[-1]}) for op in ops)


@contextlib.contextmanager
def with_a_split_last_round():
    """Hopper's forward plans as for seven slow multiprocessors. It gives the ways that it finds."""
    ways = []

    def on_few(way, call, card, pace):
        way = _division.Division(way.estimate._replace(microseconds=0), way.packed_heads)
        slow = pace._replace(step=1000)
        ways.append(_division.with_last_round_filled(way, call, card.for_workers(7), slow))
        return ways[-1]

    with mock.patch.object(forward, "with_last_round_filled", on_few):
        yield ways
