"""``attn_implementation="fmha"`` for the models of Hugging Face transformers."""

__all__ = ["install"]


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
    from fmha.integrations.transformers import _attention, _masks

    transformers.AttentionInterface.register("fmha", _attention.attention)
    transformers.AttentionMaskInterface.register("fmha", _masks.create_mask)
