"""``attn_implementation="fmha"`` for the models of Hugging Face transformers."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import wrapt

__all__ = ["install"]


@functools.cache
def install() -> None:
    """Makes ``"fmha"`` a valid ``attn_implementation``. No model changes until it asks for it."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError("This needs transformers: pip install 'fmha[transformers]'") from error
    major, minor = (int(part) for part in transformers.__version__.split(".")[:2])
    if (major, minor) < (5, 17):
        raise ImportError(
            f"transformers is {transformers.__version__}, and fmha needs 5.17 or later: "
            "pip install --upgrade transformers"
        )
    from fmha.integrations.transformers import _attention, _batching, _masks

    transformers.AttentionInterface.register("fmha", _attention.attention)
    transformers.AttentionMaskInterface.register("fmha", _masks.create_mask)
    _batching.register()
    wrapt.wrap_function_wrapper(
        transformers.PreTrainedModel, "get_correct_attn_implementation", _choose
    )


def _choose(choose: Callable[..., str], model: Any, arguments: Any, keywords: Any) -> str:
    """transformers would let any model have the name, even one that never looks it up."""
    chosen = choose(*arguments, **keywords)
    # The parts of a composite model come here by themselves.
    if (
        chosen != "fmha"
        or model.config.sub_configs
        or not _attends_by_itself(type(model).__module__)
    ):
        return chosen
    chosen = choose(None)
    hint = " fmha.integrations.sdpa.install() routes that to fmha." * (chosen == "sdpa")
    warnings.warn(
        f'{type(model).__name__} has attention code of its own, and would never call "fmha". It '
        f'runs with attn_implementation="{chosen}".{hint}',
        stacklevel=2,
    )
    return chosen


def _attends_by_itself(modeling_file: str) -> bool:
    names = getattr(sys.modules.get(modeling_file), "__dict__", {})
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(
        "Attention" in name and x.__module__ == modeling_file and issubclass(x, torch.nn.Module)
        for name, x in names.items()
        if isinstance(x, type)
    )
