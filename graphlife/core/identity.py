"""Who this process is, for errors and events."""

import functools
import os
import secrets

import torch.distributed as dist

_last_seen: int | None = None


@functools.cache
def process_id() -> str:
    """Unlike a host name and a pid, it differs from one start of a container to the next."""
    return secrets.token_hex(6)


os.register_at_fork(after_in_child=process_id.cache_clear)


def global_rank() -> int:
    """This process's rank in the default group, also before it is made and after it is gone."""
    global _last_seen
    if dist.is_initialized():
        _last_seen = dist.get_rank()
    if _last_seen is not None:
        return _last_seen
    announced = os.environ.get("RANK", "")
    return int(announced) if announced.isdecimal() else 0
