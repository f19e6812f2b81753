"""Which of a communicator's channels a call uses: its owner's, or else its stream's."""

import contextlib
from collections.abc import Hashable, Iterator

from graphlife.comm.channel import Channel
from graphlife.comm.symmetric_buffer import SymmetricBuffer
from graphlife.core import transaction
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.device import Device
from graphlife.core.errors import CaptureAborted, ChannelBroken, UsageError
from graphlife.core.interrupts import shielded
from graphlife.core.release import as_error
from graphlife.core.scope import Scope, State


@contextlib.contextmanager
def alone(scope: Scope) -> Iterator[Scope]:
    """Run set-up outside any ``CaptureSession`` as a small transaction of its own."""
    try:
        yield scope
    except BaseException as error:
        raised = transaction.fail(scope, error)
        if isinstance(raised, CaptureAborted):
            raise ChannelBroken(f"{scope.name!r} failed: {raised._reason}", raised.rank) from None
        raise
    transaction.commit(scope)


class Channels:
    def __init__(
        self,
        name: str,
        store_group: StoreGroup,
        device: Device,
        transport: str,
        nbytes: int,
        timeout: float,
    ) -> None:
        self._name = name
        self._store_group = store_group
        self._device = device
        self._transport = transport
        self._nbytes = nbytes
        self._timeout = timeout
        self._open: dict[Hashable, Channel] = {}
        self._eager_scopes: list[Scope] = []

    def for_call(self, scope: Scope | None) -> Channel:
        """Opening is collective. Ranks pair their eager channels by order of first use."""
        key = self._device.stream() if scope is None else scope
        return self._open.get(key) or self._add(key, scope)

    def unreleased(self) -> list[Scope]:
        """The owners of eager channels that `close` has yet to release."""
        return [o for o in self._eager_scopes if o.state in (State.COMMITTED, State.BROKEN)]

    def require_unused(self) -> None:
        users = sorted(repr(key.name) for key in self._open if isinstance(key, Scope))
        if users:
            raise UsageError(
                f"cannot close {self._name!r} while {', '.join(users)} has a channel of it. "
                "Close that CaptureSession first."
            )

    def close(self) -> None:
        if (scopes := self.unreleased()) and (problems := transaction.close(*scopes)):
            raise as_error(self._name, problems)

    @shielded
    def _add(self, key: Hashable, scope: Scope | None) -> Channel:
        if scope is not None:
            return self._open_for(key, scope)
        name = f"{self._name}/eager/{len(self._eager_scopes)}"
        scope = Scope.outermost(name, self._store_group, self._device, self._timeout)
        self._eager_scopes.append(scope)
        with alone(scope):
            return self._open_for(key, scope)

    def _open_for(self, key: Hashable, scope: Scope) -> Channel:
        def forget() -> None:
            if self._open.get(key) is channel:
                del self._open[key]

        channel = Channel(
            SymmetricBuffer(scope, self._store_group, self._transport, self._nbytes),
            self._name,
            forget,
        )
        channel.open()
        self._open[key] = channel
        return channel
