"""Counts what torch's operators do, so that growth can be tested without a clock."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# These touch only a part of their first argument.
_SPARSE = {aten.index_select, aten.gather, aten.index, aten.searchsorted}
_SPARSE |= {aten.index_add_, aten.index_put_, aten.scatter_reduce_}
_SHAPE_ONLY = {aten.new_zeros, aten.new_full, aten.new_empty}


class Work(TorchDispatchMode):
    """The operators that were called, and the elements that they read or wrote."""

    calls = elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.calls += 1
        if not function.is_view:
            skips_first = function.overloadpacket in _SPARSE | _SHAPE_ONLY
            is_in_place = args and result is args[0]
            touched = tree_leaves((args[skips_first:], () if is_in_place else result))
            self.elements += sum(x.numel() for x in touched if isinstance(x, torch.Tensor))
        return result


def work_of(function):
    with Work() as work:
        function()
    return work
