"""Every call to `torch.distributed` that moves data."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fmha._spec.target import on_device

Tensor = torch.Tensor
Arrival = Callable[[], list[Tensor]]  # Waits for an exchange, and returns what it received.

# By group, not by `Link`: what decides whether a collective runs must be the same on every rank.
_opened: weakref.WeakKeyDictionary[dist.ProcessGroup, set[str]] = weakref.WeakKeyDictionary()
_on_host: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def _renamed(new: str, old: str) -> Any:
    return getattr(dist, new, None) or getattr(dist, old)


def _as_bytes(x: Tensor) -> Tensor:
    """Backends differ in the dtypes that they carry, but all carry bytes."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


class Link:
    """A process group. Tensors that its backend cannot reach are copied to where it can."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._last_accelerator: torch.device | None = group.bound_device_id

    def _carrier(self, device: torch.device) -> torch.device:
        # gloo lists CUDA among its devices, but sends point to point only from the host.
        if self._backends.get(device.type, "gloo") != "gloo":
            if device.type != "cpu":
                self._last_accelerator = device
            return device
        if "cpu" in self._backends:
            return torch.device("cpu")
        # The current device is the last resort: it is 0 on every rank that has not chosen one.
        kind = next(iter(self._backends))
        return self._last_accelerator or torch.device(
            kind, torch.accelerator.current_device_index()
        )

    def _outgoing(self, x: Tensor) -> Tensor:
        return x.to(self._carrier(x.device)).contiguous()

    def open(self, device: torch.device) -> None:
        """Collective. Lets exchanges of tensors on `device` involve only some of the ranks.

        NCCL makes its communicator in a group's first operation, in which every rank must take
        part. `gather_words` is no such operation.
        """
        carrier, opened = self._carrier(device), _opened.setdefault(self.group, set())
        if carrier.type not in opened:
            self.all_gather(torch.zeros(1, dtype=torch.int64, device=carrier))
            opened.add(carrier.type)

    def runs_kernels_on(self, device: torch.device) -> bool:
        """Whether an exchange of tensors on `device` needs its multiprocessors."""
        return self._carrier(device).type == "cuda"

    def gather_words(self, words: Sequence[int]) -> list[list[int]]:
        """Every rank's integers. Each must give equally many.

        They go from host to host. NCCL would queue them behind its earlier operations, and so
        behind the kernels that those wait for.
        """
        sent = torch.tensor([words], dtype=torch.int64, device="cpu")
        if "cpu" in self._backends:
            return self.all_gather(sent).tolist()
        if self.group not in _on_host:
            # Unlike `new_group`, this involves no rank outside the group.
            store = dist.PrefixStore("fmha", self.group.get_group_store())
            own: Any = self.group._get_backend(torch.device(next(iter(self._backends))))
            _on_host[self.group] = dist.ProcessGroupGloo(
                store, self.rank, self.size, own.options._timeout
            )
        received = sent.new_empty(self.size, len(words))
        _on_host[self.group].allgather([list(received)], [sent[0]]).wait()
        return received.tolist()

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, end to end along axis 0."""
        sent = self._outgoing(x)
        received = sent.new_empty((self.size * x.shape[0], *x.shape[1:]))
        if x.numel():
            gather = _renamed("all_gather_single", "all_gather_into_tensor")
            gather(_as_bytes(received), _as_bytes(sent), group=self.group)
        return received.to(x.device)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's share, along axis 0, of the sum of every rank's `x`."""
        sent = self._outgoing(x)
        received = sent.new_empty((x.shape[0] // self.size, *x.shape[1:]))
        if x.numel():
            scatter = _renamed("reduce_scatter_single", "reduce_scatter_tensor")
            scatter(received.view(-1), sent.view(-1), group=self.group)
        return received.to(x.device)

    def all_to_all(self, x: Tensor, rows_to: Sequence[int], rows_from: Sequence[int]) -> Tensor:
        """Deals axis 0 out to the ranks, and lays what they deal this one end to end."""
        sent = self._outgoing(x)
        received = sent.new_empty((sum(rows_from), *x.shape[1:]))
        if row_bytes := math.prod(x.shape[1:]) * x.element_size():
            taken, given = ([rows * row_bytes for rows in each] for each in (rows_from, rows_to))
            dist.all_to_all_single(_as_bytes(received), _as_bytes(sent), taken, given, self.group)
        return received.to(x.device)

    def exchange(
        self,
        tensors: Sequence[Tensor],
        destination: int,
        shapes: Sequence[Sequence[int]],
        source: int,
        like: Tensor,
    ) -> Arrival:
        """Starts to send `tensors`, and to receive ones of `shapes` that are otherwise as `like`.

        Two ranks must start their exchanges with each other in the same order.
        """
        carrier = self._carrier(like.device)
        received = [like.new_empty(shape, device=carrier) for shape in shapes]
        operations = [
            dist.P2POp(operation, _as_bytes(x), group=self.group, group_peer=peer)
            for operation, peer, group in (
                (dist.irecv, source, received),
                (dist.isend, destination, map(self._outgoing, tensors)),
            )
            for x in group
            if x.numel()
        ]
        with on_device(carrier):  # NCCL runs a batch on the current device.
            requests = dist.batch_isend_irecv(operations) if operations else []

        def arrive() -> list[Tensor]:
            while requests:
                requests.pop().wait()
            operations.clear()  # Until now they kept the buffers that were being sent.
            arrived = [x.to(like.device) for x in received]
            received.clear()
            return arrived

        return arrive
