"""Keeps the warm-ups of a serving scheduler out of its KV cache."""

import torch

from graphlife_sglang.rank import srt


@torch.inference_mode()
def forget_slots() -> None:
    """Point the dummy batches at the padding slot. The last batch's may be in the radix cache.

    All runners share their input buffers, which SGLang resets only for a decode runner's capture.
    """
    buffers = srt("model_executor.input_buffers")
    indices = getattr(buffers, "INDEX_SEMANTIC_BUFFERS", None) or buffers._INDEX_SEMANTIC_BUFFERS
    for (name, *_), buffer in buffers._forward_input_buffer_pool.items():
        if name in indices:
            buffer.zero_()
