"""With ``GRAPHLIFE=1``, puts SGLang's graph captures under graphlife. It is an SGLang plugin."""

import os


def register() -> None:
    """SGLang calls this in its launcher and in each scheduler."""
    if os.environ.get("GRAPHLIFE", "").strip():
        from graphlife_sglang import plugin

        plugin.load()
