"""Who this process is, for errors and events."""

import functools
import os
import secrets

import torch.distributed as dist

_last_rank: int | None = None


@functools.cache
def process_id() -> str:
    """Return a random id. A host name and a pid can repeat when a container restarts."""
    return secrets.token_hex(6)


os.register_at_fork(after_in_child=process_id.cache_clear)


def global_rank() -> int:
    """Return the rank in the default group, also before its creation and after its destruction."""
    global _last_rank
    if dist.is_initialized():
        _last_rank = dist.get_rank()
    if _last_rank is not None:
        return _last_rank
    from_launcher = os.environ.get("RANK", "")
    return int(from_launcher) if from_launcher.isdecimal() else 0
