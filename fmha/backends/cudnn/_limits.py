"""What cuDNN cannot run, or is known to get wrong, as reasons.

The ops call below PyTorch's own checks (``sdp_utils.cpp``), so these are at least as strict as
those of its newest release.
"""

import os
from collections.abc import Iterator

import torch

from fmha._spec.problem import Problem
from fmha._spec.target import Target

_OLDEST_VERSION = 91900  # The one that the tests ran on. PyTorch works around faults in older ones.
_RAGGED_SETTING = "TORCH_CUDNN_SDPA_AVOID_RECOMPILE"
_HOPPER = (9, 0)
_DROPOUT_LEVELS = 16

_WIDEST_ANYWHERE = 128
_LATENT_HEADS = (192, 128)  # The one wider pair that every supported version takes on Hopper.
_WIDEST_HEADS = (256, 256)
_OLDEST_FOR_WIDE_HEADS = 92201
_OLDEST_TORCH_FOR_WIDE_HEADS = "2.14"  # They also need the cuDNN frontend that torch is built on.

# pytorch/pytorch#193893: on these major versions of GPU, one query gives wrong values.
_BAD_DECODING_GPUS = (10, 11)
_DECODING_FIXED_SINCE, _DECODING_BACKPORT = 92501, 92401
# NVIDIA/cudnn-frontend#628: the backward leaves the absent half of a last tile of keys unmasked.
_KEY_TILE = 128


def installation_reasons() -> list[str]:
    try:
        version = torch.backends.cudnn.version()
    except RuntimeError as error:  # Another cuDNN on the library path hides torch's.
        return [f"cuDNN does not load: {str(error).splitlines()[0]}"]
    if version is None:
        return [f"torch {torch.__version__} was built without cuDNN"]
    if version < _OLDEST_VERSION:
        return [f"cuDNN's version is {version}; needs {_OLDEST_VERSION} or later"]
    if os.environ.get(_RAGGED_SETTING) == "1":
        return [f"{_RAGGED_SETTING}=1 makes torch lay out the LSE in another way; unset it"]
    return []


def reasons(problem: Problem, target: Target, direction: str) -> Iterator[str]:
    queries, keys = problem.q.shape[1], problem.k.shape[1]
    version = _version(target)
    yield from _head_reasons(problem, target, direction, version)
    if problem.p * _DROPOUT_LEVELS % 1:
        yield f"p is {problem.p:g}; needs a multiple of 1/{_DROPOUT_LEVELS}"
    if keys == 1:
        yield "there is 1 key to see; needs at least 2"
    if queries == 1 and problem.p:
        yield "there is 1 query; needs at least 2 with dropout"
    decodes = version >= _DECODING_FIXED_SINCE or version == _DECODING_BACKPORT
    if queries == 1 and not decodes and (target.capability or _HOPPER)[0] in _BAD_DECODING_GPUS:
        yield f"there is 1 query, which cuDNN before 9.25.1 gets wrong on {target}"
    if direction == "backward":
        overflows = "its gradients are then not finite where all of a query's scores are very low"
        if queries == 1:  # NVIDIA/cudnn-frontend#1072
            yield f"there is 1 query; {overflows}"
        if keys % _KEY_TILE == _KEY_TILE // 2:
            yield f"there are {keys} keys, an odd multiple of {_KEY_TILE // 2}; {overflows}"


def _version(target: Target) -> int:
    """A machine that is not here may have any, so it counts as having the oldest."""
    if target.hypothetical or installation_reasons():
        return _OLDEST_VERSION
    return torch.backends.cudnn.version()


def _head_reasons(problem: Problem, target: Target, direction: str, version: int) -> Iterator[str]:
    sizes = problem.q.shape[-1], problem.v.shape[-1]
    if max(sizes) <= _WIDEST_ANYWHERE:
        return
    limit = f"head size is {max(sizes)}; needs at most {_WIDEST_ANYWHERE}"
    if target.capability != _HOPPER:
        yield f"{limit} on {target}"
    elif sizes == _LATENT_HEADS:
        return
    elif version < _OLDEST_FOR_WIDE_HEADS or torch.__version__ < _OLDEST_TORCH_FOR_WIDE_HEADS:
        yield f"{limit}, or 192 with values of 128, before cuDNN 9.22.1 and torch 2.14"
    elif direction == "backward" and sizes != _WIDEST_HEADS:
        yield f"{limit}, or 192 with values of 128, or 256 for both"
