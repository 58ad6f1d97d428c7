"""Writes docs/gallery.md and its pictures, from the code of the variants and a benchmark's run."""

from __future__ import annotations

import argparse
import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import fmha
from benchmarks import functions, markdown, report, variants
from benchmarks.modified import DROP_IN, OURS, PEER
from benchmarks.variants import Maker

_HEADS, _HEAD_SIZE, _DOTS_PER_INCH, _COLOURS = 8, 64, 100, 128
_TIMES = "## Times"
_OPENING = """\
# Gallery

Well-known variants of attention, each as [a score function](functions.md), [a mask](masks.md) or
both. A picture shows the weights of one head from `fmha.attention_weights`; grey is hidden.

Each recipe returns a `Variant`, which only holds its parts. Pass its `score_mod` to an attention
call, and its `mask_mod` to `TileMask.from_function` or `create_block_mask`. Where it has an
`attn_bias`, that says all that the two functions do, and is faster.

```python
import math
from collections import namedtuple

import torch

import fmha
from fmha.attn_bias import MaskedBias, NeighborhoodMask

Variant = namedtuple("Variant", "score_mod mask_mod attn_bias table", defaults=[None] * 4)
```

This page is written from `benchmarks/variants.py`:

```sh
python -m benchmarks --rows functions --json functions.json
python -m benchmarks.gallery --times functions.json --pictures
```
"""


def _section(make: Maker) -> str:
    name, caption = make.__name__, inspect.getdoc(make)
    code = re.sub(r'^    """.*"""\n', "", inspect.getsource(make), count=1, flags=re.M)
    title = {"alibi": "ALiBi", "prefix_lm": "Prefix-LM"}.get(name, name.capitalize())
    picture = f"![The weights under {name}](gallery/{name}.png)"
    return f"## {title.replace('_', ' ')}\n\n{caption}\n\n```python\n{code}```\n\n{picture}\n"


def page(times: str = "") -> str:
    return "\n".join(filter(None, [_OPENING, times, *map(_section, variants.GALLERY)]))


def times_in(text: str) -> str:
    """That section of an earlier page, if it has one."""
    found = re.search(rf"^{_TIMES}\n.*?(?=\n## )", text, re.M | re.S)
    return found[0] if found else ""


def times_of(path: Path) -> str:
    setting, results = report.load(path)
    shown = [name for name, row in functions.ROWS.items() if not row.built_in]
    results = [result for result in results if result.row in shown]
    if not results:
        sys.exit(f"--times: {path} has no variant's row. Run the suite with --rows functions.")
    words = (
        f"Milliseconds on one {setting['gpu']} with torch {setting['torch']}, forward / forward "
        f"plus backward.\n`{OURS}` is `memory_efficient_attention`. `{DROP_IN}` and PyTorch's "
        "compiled Flex get the same two\nfunctions and `BlockMask`. The speed-up is over Flex."
    )
    table = "\n".join(markdown.table_lines(results, [OURS, DROP_IN, PEER]))
    return f"{_TIMES}\n\n{words}\n\n{table}\n"


def draw(make: Maker, path: Path) -> None:
    from PIL import Image  # matplotlib depends on it.

    torch.manual_seed(0)
    length = variants.small_length(make)
    # Scores near 0 let the variant show. A cap shows only on large ones.
    spread = 8.0 if make is variants.softcap else 0.1
    q, k = (spread * torch.randn(1, length, _HEADS // 2, n, _HEAD_SIZE) for n in (2, 1))
    weights = fmha.attention_weights(q, k, **make(_HEADS, length, "cpu").arguments(length, "cpu"))
    fmha.plot_attention_weights(weights[0, 2, 0]).savefig(path, dpi=_DOTS_PER_INCH)
    with Image.open(path) as image:
        small = image.convert("RGB").quantize(
            _COLOURS, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE
        )
    small.save(path, optimize=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gallery", description=__doc__)
    add = parser.add_argument
    add("--times", type=Path, metavar="JSON", help="of the suite; by default the page's are kept")
    add("--pictures", action="store_true", help="draw them anew; needs matplotlib")
    add("--folder", type=Path, default=Path("docs"), help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if not arguments.folder.is_dir():
        sys.exit(f"--folder is {arguments.folder}; it must be a folder that exists.")
    path = arguments.folder / "gallery.md"
    if arguments.times is not None:
        times = times_of(arguments.times)
    else:
        times = times_in(path.read_text()) if path.exists() else ""
    if arguments.pictures:
        (arguments.folder / "gallery").mkdir(exist_ok=True)
        for make in variants.GALLERY:
            draw(make, arguments.folder / "gallery" / f"{make.__name__}.png")
    path.write_text(page(times))


if __name__ == "__main__":
    main()
