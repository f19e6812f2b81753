"""One owner's b12x channel as a `graphlife.Resource`, with a vote before each of b12x's exchanges.

Those exchanges are collectives of the process group, and nothing calls a rank back out of one.
"""

import contextvars
import time
from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.distributed as dist

from graphlife import CaptureAborted, CaptureSession, current_session
from graphlife_b12x import releases


@attrs.frozen
class Peers:
    """The ranks of one pool."""

    group: dist.ProcessGroup
    device: torch.device
    timeout: float

    def session(self, name: str) -> CaptureSession:
        """Inside another it keeps that one's timeout, and hears of a failure there at once."""
        timeout = None if current_session() else self.timeout
        return CaptureSession(
            name, group=self.group, device=self.device, timeout=timeout, audit="off"
        )

    def meet(self, purpose: str) -> None:
        """Go on only if all ranks have come here, with an idle device."""
        with self.session(purpose):
            pass

    def meet_apart(self, purpose: str) -> None:
        """The same, outside the open sessions: they may be doomed, or differ between ranks."""
        end = time.monotonic() + self.timeout
        peers = self
        while True:
            try:
                return contextvars.Context().run(peers.meet, purpose)
            except CaptureAborted as error:
                # A late rank first reads the attempts that its peers have given up on.
                remaining = round(end - time.monotonic(), 1)
                if error.rank is None or remaining <= 0:
                    raise
                peers = attrs.evolve(self, timeout=remaining)


class Channel:
    """A pool of its own with one channel in it.

    A shared pool can give channels back only newest first, and owners end in any order.

    Attributes:
        native: b12x's channel, from a successful `open` until the release begins.
    """

    kind = "channel"
    nbytes = 0  # b12x does not tell

    def __init__(self, name: str, peers: Peers) -> None:
        self.name = name
        self.native: Any = None
        self.is_released = False
        self._peers = peers
        self._pool: Any = None
        self._ticket: Any = None

    def open(self, make_pool: Callable[[], Any]) -> None:
        """All ranks must have met, and have recorded it, so that all will come to `release`."""
        try:
            pool = make_pool()
            try:
                self.native = pool.for_stream()
            except Exception:
                pool.close()  # local while it is empty; b12x keeps an unclosed one for ever
                raise
        except Exception as error:
            self._ticket = getattr(error, "retryable_setup", None)
            error.add_note(
                f"It was raised by the opening of {self.name!r}, on rank {dist.get_rank()}."
            )
            raise
        self._pool = pool

    def release(self) -> None:
        self.native = None
        peers = self._peers
        # Ranks that would enter different collectives wait under different names, and time out.
        peers.meet_apart(f"release of {self.name}{'' if self._ticket is None else ', half open'}")
        if self._ticket is not None:
            self._ticket.retry()
            self._ticket = None
        if self._pool is not None:
            self._pool.close()
        else:
            stand_in = [releases.NoChannel()]
            releases.TEARDOWN.find()(stand_in, exchange_group=peers.group, device=peers.device)
        self._pool, self.is_released = None, True
