"""The counters that persistent kernels draw their work from."""

import contextlib
import threading

import torch

_COUNTER_WORDS = 2
_counters: dict[tuple[int, int], torch.Tensor] = {}


def work_counters(device: int, stream: int) -> torch.Tensor:
    """Zeroed int32 words that no concurrent kernel uses. A kernel leaves them zeroed.

    Launches on one stream never overlap, so they share a set and save a fill. A graph may be
    replayed on any stream, so it gets its own.
    """
    if torch._C._cuda_isCurrentStreamCapturing():
        return _zeros(device)
    counters = _counters.get((device, stream))
    if counters is None:
        counters = _counters[device, stream] = _lasting_zeros(device)
    return counters


def _zeros(device: int) -> torch.Tensor:
    return torch.zeros(_COUNTER_WORDS, dtype=torch.int32, device=f"cuda:{device}")


def _lasting_zeros(device: int) -> torch.Tensor:
    """On the current stream, but from another thread.

    While torch.compile warms a CUDA graph up, this thread allocates from the graph's private pool,
    where nothing may outlive the call. An executor would refuse work once the main thread has
    returned, and some versions of Python then refuse a thread too.
    """
    stream = torch.cuda.current_stream(device)
    allocated: list[torch.Tensor] = []

    def allocate() -> None:
        with contextlib.suppress(RuntimeError), torch.cuda.stream(stream):
            allocated.append(_zeros(device))

    with contextlib.suppress(RuntimeError):
        elsewhere = threading.Thread(target=allocate, name="fmha-counters")
        elsewhere.start()
        elsewhere.join()
    # A failure to allocate repeats here, where the caller sees it.
    return allocated[0] if allocated else _zeros(device)
