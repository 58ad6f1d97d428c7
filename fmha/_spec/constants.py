"""Numbers as float32 tensors on a device, kept so that a warm call neither fills nor copies one."""

import concurrent.futures

import torch

from fmha._spec.memory import is_intercepted

Tensor = torch.Tensor
_Key = tuple[str, float, torch.device]
_CAPACITY = 4096

_recent: dict[_Key, Tensor] = {}
# A CUDA graph holds the address of these, and nothing tells when it is gone.
_captured: dict[_Key, Tensor] = {}


def constant(name: str, number: float, device: torch.device) -> Tensor:
    """Of rank 0, and never to be written. Names get their own, since guards are slow on repeats."""
    if is_intercepted():
        return _filled(number, device)
    key = name, number, device
    if (found := _captured.get(key)) is not None:
        return found
    found = _recent.get(key)
    if device.type == "cuda" and torch._C._cuda_isCurrentStreamCapturing():
        # One that is made now has its value only during a replay, so it is the graph's alone.
        return _filled(number, device) if found is None else _captured.setdefault(key, found)
    if found is None:
        if len(_recent) >= _CAPACITY:
            _forget()
        found = _recent[key] = _made(number, device)
    return found


def _filled(number: float, device: torch.device) -> Tensor:
    return torch.full((), number, dtype=torch.float32, device=device)


def _made(number: float, device: torch.device) -> Tensor:
    """It is filled when this returns, so every stream may read it.

    That happens on a stream of its own, so the host does not wait for the caller's queued work.
    """

    def make() -> Tensor:
        with torch.inference_mode(False), torch.cuda.stream(stream := torch.cuda.Stream(device)):
            filled = _filled(number, device)
        stream.record_event().synchronize()
        return filled

    if device.type != "cuda":
        with torch.inference_mode(False):
            return _filled(number, device)
    # This thread may be allocating from the pool of torch.compile's CUDA graphs, which lets nothing
    # outlive a call.
    with concurrent.futures.ThreadPoolExecutor(1) as elsewhere:
        return elsewhere.submit(make).result()


def _forget() -> None:
    held = _recent.copy()
    _recent.clear()
    for device in {device for _, _, device in held if device.type == "cuda"}:
        torch.cuda.synchronize(device)  # A kernel on any stream may still be reading them.
