"""With ``GRAPHLIFE=1``, puts vLLM's graph captures under graphlife. vLLM loads it as a plugin."""

import os


def register() -> None:
    """vLLM calls this in each of its processes. Only a GPU worker gets the wrappers."""
    if os.environ.get("GRAPHLIFE", "").strip():
        from graphlife_vllm import plugin

        plugin.load()
