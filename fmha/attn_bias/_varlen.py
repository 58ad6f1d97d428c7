"""What the biases over several sequences in a batch of one have in common."""

from collections.abc import Iterable
from typing import ClassVar

import torch

from fmha._spec.mask import Layout, LayoutForm, MaskPart, MaskSpec
from fmha._spec.memory import is_intercepted
from fmha.attn_bias import _layout_checks
from fmha.attn_bias._base import AttentionBias, band_matrix
from fmha.attn_bias._mirror import Reading
from fmha.attn_bias._positions import kernel_ready
from fmha.attn_bias._seqinfo import _SeqLenInfo

_CPU = torch.device("cpu")


class VarlenBias(AttentionBias):
    _KIND: ClassVar[MaskPart]
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo

    def __post_init__(self) -> None:
        self._check_counts()
        self._check_window()

    def _check_counts(self) -> None:
        q_info, k_info = self.q_seqinfo, self.k_seqinfo
        queries = q_info._count()
        if k_info is not q_info and queries != (keys := k_info._count()):
            raise ValueError(
                f"{type(self).__name__} has {queries} query sequences and {keys} key "
                "sequences; q_seqlen and kv_seqlen need one entry for each sequence"
            )

    def _arranged(self, max_q: int, max_k: int, keys: int, device: torch.device) -> Layout:
        """The mask's tensors on `device`, given bounds on its lengths. Nothing is read."""
        raise NotImplementedError

    def _is_surely_whole(self, reading: Reading, layout: Layout, keys: int) -> bool:
        """A quick test that no sequence's keys are broken. False leaves it open."""
        return reading.lowest >= 0 and reading.furthest <= keys and reading.longest <= layout.max_k

    def _is_on_host(self) -> bool:
        return self.q_seqinfo._seqstart.is_cpu and self.k_seqinfo._seqstart.is_cpu

    def _layout(self, queries: int, keys: int, device: torch.device) -> Layout:
        self._check_counts()
        q_info, k_info = self.q_seqinfo, self.k_seqinfo
        if device == _CPU or self._is_on_host():
            if not is_intercepted():
                q_reading = q_info._read()
                k_reading = q_reading if k_info is q_info else k_info._read()
                if q_reading and k_reading:
                    return self._layout_as_read(q_reading, k_reading, queries, keys, device)
            elif device == _CPU:
                if torch.jit.is_tracing():  # torch.jit.trace makes tensors of sizes.
                    queries, keys = int(queries), int(keys)
                layout = self._arranged(queries, keys, keys, device)
                return _layout_checks.checked_when_run(layout, queries, keys)
        q_total, max_q = q_info._extent(queries)
        k_total, max_k = (q_total, max_q) if k_info is q_info else k_info._extent(keys)
        _layout_checks.check_totals(self._KIND, q_total, k_total, queries, keys)
        return self._arranged(max_q, max_k, keys, device)

    def _remembered_layout(
        self, queries: int, keys: int, device: torch.device
    ) -> tuple[LayoutForm, dict[str, torch.Tensor]]:
        """`_layout`, as its form and tensors. On a GPU, the layers of a model share one answer."""
        q_info, k_info = self.q_seqinfo, self.k_seqinfo
        state = self._KIND, queries, keys, device, id(q_info), q_info._state(), k_info._state()
        pages = self._page_state() if self._KIND is MaskPart.PAGED else None
        if (memo := k_info._memo) is not None and memo[0] == (state, pages):
            return memo[1]
        layout = self._layout(queries, keys, device)
        answer = layout.form, MaskSpec(layout).tensors()
        own = {id(x) for x in (*q_info._tensors(), *k_info._tensors())} | set((pages or ())[:1])
        # Values on the host are checked in each call, and a copy would go stale.
        if device != _CPU and all(id(x) in own for x in answer[1].values()):
            k_info._memo = (state, pages), answer
        return answer

    def _page_state(self) -> tuple[object, ...]:
        """What `_layout` reads of a page table, its identity first."""
        raise NotImplementedError

    def _layout_as_read(
        self, q: Reading, k: Reading, queries: int, keys: int, device: torch.device
    ) -> Layout:
        _layout_checks.check_totals(self._KIND, q.values[0][-1], k.values[0][-1], queries, keys)
        # The stated maxima, which the readings have widened, change less often than the lengths.
        max_q = min(self.q_seqinfo._max_seqlen, queries)
        max_k = min(self.k_seqinfo._max_seqlen, keys)
        layout = self._arranged(max_q, max_k, keys, device)
        if q.values[0][0] != 0 or q.lowest < 0 or not self._is_surely_whole(k, layout, keys):
            on_host = layout if device == _CPU else self._arranged(max_q, max_k, keys, _CPU)
            _layout_checks.check_layout(on_host, queries, keys)
        return layout

    def _query_starts(self, device: torch.device) -> torch.Tensor:
        return kernel_ready(self.q_seqinfo._seqstart, device)

    def _width(self, keys: int) -> int:
        """The columns of the bias that `materialize` makes when it is asked for `keys`."""
        return keys

    def _key_rows(self, device: torch.device) -> Iterable[torch.Tensor]:
        return (torch.arange(*span, device=device) for span in self.k_seqinfo.intervals())

    def _visible(self, queries: int, keys: int, device: torch.device) -> torch.Tensor:
        width, home = self._width(keys), self.q_seqinfo._seqstart.device
        # On the CPU, if the values can be had, so that broken sequences are refused.
        self._layout(queries, width, home if self.q_seqinfo._read() is None else _CPU)
        band = self._band()
        visible = torch.zeros(queries, width, dtype=torch.bool, device=device)
        spans = zip(self.q_seqinfo.intervals(), self._key_rows(device), strict=True)
        for (start, end), rows in spans:
            visible[start:end].index_add_(
                1, rows, band_matrix(band, end - start, len(rows), device)
            )
        return visible
