"""Plain-text layout for reports. ASCII only, so that they survive any log or terminal."""

import textwrap
from collections.abc import Collection, Sequence

_WIDTH = 100
_NARROWEST_LAST_COLUMN = 40


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Indented, aligned lines. The last column wraps; the columns in `right` align right."""
    widths = [max(map(len, column)) for column in zip(*(row[:-1] for row in rows), strict=True)]
    lines = []
    for *cells, last in rows:
        lead = "  " + "".join(
            (cell.rjust if index in right else cell.ljust)(widths[index]) + "  "
            for index, cell in enumerate(cells)
        )
        room = max(_WIDTH - len(lead), _NARROWEST_LAST_COLUMN)
        for paragraph in last.split("\n"):
            wrapped = textwrap.wrap(
                paragraph,
                room,
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            )
            for piece in wrapped or [""]:
                lines.append((lead + piece).rstrip())
                lead = " " * len(lead)
    return lines


def byte_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
