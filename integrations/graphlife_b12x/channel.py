"""Makes a b12x channel a `graphlife.Resource`, with a vote before each of b12x's exchanges.

Those exchanges are collectives of the process group, which a rank cannot be called back from.
"""

import contextvars
import time
from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.distributed as dist

from graphlife import CaptureAborted, CaptureSession, current_session


@attrs.frozen
class Peers:
    """The ranks of one pool."""

    group: dist.ProcessGroup
    device: torch.device
    timeout: float

    def session(self, name: str, **options: Any) -> CaptureSession:
        """Return a session. A nested one inherits its timeout, and sees outer failures at once."""
        timeout = None if current_session() else self.timeout
        return CaptureSession(
            name, group=self.group, device=self.device, timeout=timeout, audit="off", **options
        )

    def barrier(self, purpose: str) -> None:
        """Wait until all ranks are here, with idle devices."""
        with self.session(purpose):
            pass

    def barrier_outside_sessions(self, purpose: str) -> None:
        """Wait outside the open sessions, which may have failed, or differ between ranks."""
        end = time.monotonic() + self.timeout
        peers = self
        while True:
            try:
                return contextvars.Context().run(peers.barrier, purpose)
            except CaptureAborted as error:
                # A late rank first reads the attempts that its peers have given up on.
                remaining = round(end - time.monotonic(), 1)
                if error.rank is None or remaining <= 0:
                    raise
                peers = attrs.evolve(self, timeout=remaining)


class Channel:
    """One channel, in a b12x pool of its own.

    A shared pool can give channels back only newest first, and sessions end in any order.

    Attributes:
        native: b12x's channel, from a successful `open` until the release begins.
        history: Whether it was called in a capture. In 1.5.1 that changes its protocol for good,
            and no rollback undoes it.
    """

    kind = "channel"
    nbytes = 0  # b12x does not tell

    def __init__(self, name: str, peers: Peers) -> None:
        self.name = name
        self.native: Any = None
        self.history = ""
        self.is_released = False
        self._peers = peers
        self._pool: Any = None
        self._retryable_setup: Any = None
        self._last_use: tuple[int, torch.cuda.Stream] | None = None

    def open(self, make_pool: Callable[[], Any]) -> None:
        """Open it. Call this after a barrier and after recording it, so all ranks will release."""
        try:
            pool = make_pool()
            try:
                self.native = pool.for_stream()
            except Exception:
                pool.close()  # local while it is empty; b12x keeps an unclosed one for ever
                raise
        except Exception as error:
            self._retryable_setup = getattr(error, "retryable_setup", None)
            error.add_note(
                f"It was raised by the opening of {self.name!r}, on rank {dist.get_rank()}."
            )
            raise
        self._pool = pool

    def order_call(self, capture: int, stream: torch.cuda.Stream) -> None:
        """Order a captured call after the last one, even if that was on a forked stream."""
        match self._last_use:
            case (earlier, other) if earlier == capture and other != stream:
                stream.wait_stream(other)
        self._last_use = (capture, stream)

    def release(self) -> None:
        self.native, self._last_use = None, None
        if self._pool is not None:
            state, undo = "open", self._pool.close
        elif self._retryable_setup is not None:
            state, undo = "half open", self._retryable_setup.retry
        else:
            state, undo = "empty", lambda: None
        # Ranks that would enter different collectives wait under different names, and time out.
        self._peers.barrier_outside_sessions(f"release of {self.name}, {state}")
        undo()
        self._pool, self._retryable_setup, self.is_released = None, None, True
