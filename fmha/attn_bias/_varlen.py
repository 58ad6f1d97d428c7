"""What the biases over several sequences in a batch of one have in common."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from fmha._spec.mask import Band, Layout, LayoutForm, MaskPart, MaskSpec
from fmha._spec.memory import is_intercepted
from fmha._spec.sequences import check_sequences
from fmha.attn_bias import _layout_checks
from fmha.attn_bias._base import AttentionBias, band_matrix, narrowed_reach
from fmha.attn_bias._mirror import Reading
from fmha.attn_bias._positions import kernel_ready
from fmha.attn_bias._seqinfo import _SeqLenInfo

_CPU = torch.device("cpu")


@dataclass(eq=False)
class VarlenBias(AttentionBias):
    _KIND: ClassVar[MaskPart]
    _RULE: ClassVar[Band | None] = None  # A class with fields for a window overrides `_band`.
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo
    # The reaches to the left and right, where `with_window` has made them differ from the rule's.
    _window: tuple[int | None, int | None] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        self._check_counts()
        self._check_window()

    def with_window(self, left: int | None, right: int | None) -> Self:
        """What this mask shows from `left` keys before the diagonal to `right` keys after it.

        None is no limit. The diagonal is the mask's own, or else ends at the bottom right. The
        result shares this mask's tensors.
        """
        self._check_derivable("with_window")
        band = self._band() or Band(None, None, True)
        left = narrowed_reach("left", left, band.left)
        right = narrowed_reach("right", right, band.right)
        # A class's own fields hold the window if they can, as code written for xFormers reads them.
        if hasattr(self, "_window_size") and left is not None:
            return self._with(_window_size=left + 1)
        if hasattr(self, "window_left"):
            return self._with(window_left=left, window_right=right)
        is_rule = left is None and right == (None if self._RULE is None else self._RULE.right)
        return self._with(_window=None if is_rule else (left, right))

    def _with(self, **changes: Any) -> Self:
        """A shallow copy that checks and reads nothing, and that torch.compile can trace."""
        if torch.compiler.is_dynamo_compiling():
            changed = object.__new__(type(self))
            changes = {x.name: getattr(self, x.name) for x in dataclasses.fields(self)} | changes
        else:
            changed = copy.copy(self)
        for name, value in changes.items():
            setattr(changed, name, value)
        return changed

    def _with_each_part(self, change: Callable[[Any], Any]) -> Self:
        """Dynamo in torch 2.11 cannot trace the walk over all attributes."""
        if not torch.compiler.is_dynamo_compiling():
            return super()._with_each_part(change)
        is_shared, q_info = self.k_seqinfo is self.q_seqinfo, change(self.q_seqinfo)
        parts = {"q_seqinfo": q_info, "k_seqinfo": q_info if is_shared else change(self.k_seqinfo)}
        if hasattr(self, "block_tables"):
            parts["block_tables"] = change(self.block_tables)
        return self._with(**parts)

    def _band(self) -> Band | None:
        rule, window = self._RULE, self._window
        if window is None:
            return rule
        return Band(window[0], window[1], rule is None or rule.bottom_right)

    @classmethod
    def _check_needs_no_window(cls) -> None:
        if cls._band is not VarlenBias._band:
            raise TypeError(
                f"{cls.__name__} needs a window: call from_cu_seqlens on a class without one, and "
                "then with_window(left, right)"
            )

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
        if q_info._is_stated:
            return self._stated_layout(queries, keys, device)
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

    def _stated_layout(self, queries: int, keys: int, device: torch.device) -> Layout:
        """In a traced call, the operator checks the values that a CPU holds."""
        if not torch.compiler.is_compiling() and torch.jit.is_tracing():
            queries, keys = int(queries), int(keys)
        bounds = self.q_seqinfo._extent(queries)[1], self.k_seqinfo._extent(keys)[1]
        layout = self._arranged(*bounds, keys, device)._replace(is_stated=True)
        if (device == _CPU or self._is_on_host()) and not is_intercepted():
            on_host = layout if device == _CPU else self._arranged(*bounds, keys, _CPU)
            check_sequences(on_host._replace(is_stated=True), queries, keys)
        return layout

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
