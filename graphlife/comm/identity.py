"""A call's identity, which ranks compare as they make it.

It has what must be equal for a result to be right: the operation, dtype, shape and options, and
the call's place in the program. It leaves out what only shapes a rank's own result, like strides.
"""

import hashlib
import re
import threading
from typing import NamedTuple, Self

from graphlife.devices.status_flags import DESCRIPTION_BYTES

REMEDY = "Make every rank replay the same graphs and make the same calls, in the same order"

IN_THREAD = "in thread"
THREAD_REMEDY = "Call from a thread of the same name on every rank"

_DEFAULT_NUMBER = re.compile(r"(?:(?<=^Thread)|(?<=^Dummy))-\d+")
_POOL_WORKER = re.compile(r"ThreadPoolExecutor-\d+_(\d+)")
_thread = threading.local()

_TAGS = (1 << 32) - 1  # the kernels take a word with every bit set for one that has not arrived


class Identity(NamedTuple):
    """A hash of a call's text, and the text at a fixed size, so that any peer can name the call."""

    tag: int
    description: bytes

    @classmethod
    def of(cls, call: str) -> Self:
        whole = call.encode(errors="replace")
        tag = int.from_bytes(hashlib.blake2s(whole, digest_size=4).digest()) % _TAGS
        if len(whole) > DESCRIPTION_BYTES:
            kept = (DESCRIPTION_BYTES - 3) // 2
            whole = whole[:kept] + b"..." + whole[-kept:]
        return cls(tag, whole.ljust(DESCRIPTION_BYTES))  # zeros could make a word an address


def in_graph(label: str, position: int) -> str:
    """Name a captured call's place. The commit has made sure that ranks label graphs alike."""
    return f"as call {position} of graph {label!r}"


def in_thread() -> str:
    """Name an eager call's place. Two threads may take turns in another order on each rank."""
    thread = threading.current_thread()
    if thread is threading.main_thread():
        return "eagerly"
    if getattr(_thread, "name", None) != thread.name:  # a pool's worker may be renamed for each job
        _thread.name, _thread.shared_name = thread.name, _shared_name(thread)
    return f"eagerly {IN_THREAD} {_thread.shared_name!r}"


def _shared_name(thread: threading.Thread) -> str:
    """Replace the number in a default name, which counts all threads that this rank has made.

    The thread's place among the living ones with its target is the same on every rank. A pool's
    worker has a number within its pool.
    """
    if pooled := _POOL_WORKER.fullmatch(thread.name):
        return f"pool worker {pooled[1]}"
    kind = _DEFAULT_NUMBER.sub("", thread.name)
    alike = [each for each in threading.enumerate() if _DEFAULT_NUMBER.sub("", each.name) == kind]
    older = sum((len(each.name), each.name) < (len(thread.name), thread.name) for each in alike)
    return _DEFAULT_NUMBER.sub(f"-{older + 1}", thread.name)


def text(description: bytes) -> str:
    return description.rstrip(b" \0").decode(errors="replace")


def difference(peer: int, theirs: bytes, rank: int, ours: bytes) -> str:
    """Say how two ranks' calls differ. ``theirs`` is all zeros if the peer could not tell."""
    other = text(theirs) if theirs != ours else ""
    return f"rank {peer} called {other or 'something else'}, but rank {rank} called {text(ours)}"
