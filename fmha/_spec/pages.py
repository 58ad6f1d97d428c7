"""The two forms of a paged cache in a `Problem`.

It is ``[1, rows, G, K]`` wherever a view allows that. One whose pages have a stride of their own is
``[pages, page_size, G, K]``. The key and the value have the same form.
"""

from collections.abc import Sequence

from fmha._spec.problem import Problem


def has_page_axis(problem: Problem) -> bool:
    return problem.mask.layout is not None and problem.k.shape[0] != 1


def key_rows(problem: Problem) -> int:
    """Of one batch entry, or of all pages."""
    entries, rows = problem.k.shape[:2]
    return rows if problem.mask.layout is None else entries * rows


def page_stride(shape: Sequence[int], strides: Sequence[int], page_size: int) -> int:
    """In elements, for a tensor of either form: a cache, or its scales. 0 if it is broadcast."""
    if shape[0] != 1:
        return strides[0]
    return strides[1] * page_size if shape[1] > 1 else 0
