"""What an engine's graphs are called in errors, logs and reports."""

from graphlife.core.capture import naming

__all__ = ["label", "naming"]


def label(mode: str, size: int, *variants: object) -> str:
    """Such as ``full/16`` or ``piecewise/64/lora2``. Empty variants are left out."""
    return "/".join([mode.lower(), str(size), *map(str, filter(None, variants))])
