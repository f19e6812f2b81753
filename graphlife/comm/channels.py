"""Which of a communicator's channels a call uses: its owner's, or else its stream's."""

import contextlib
from collections.abc import Hashable, Iterator

from graphlife.core import transaction
from graphlife.core.device import Device
from graphlife.core.errors import CaptureAborted, ChannelBroken, UsageError
from graphlife.core.interrupts import shielded
from graphlife.core.owner import Owner, State
from graphlife.core.release import as_error
from graphlife.core.team import Team
from graphlife.resources.channel import Channel
from graphlife.resources.mesh import Mesh


@contextlib.contextmanager
def alone(owner: Owner) -> Iterator[Owner]:
    """Run set-up outside any ``CaptureSession`` as a small transaction of its own."""
    try:
        yield owner
    except BaseException as error:
        raised = transaction.fail(owner, error)
        if isinstance(raised, CaptureAborted):
            raise ChannelBroken(f"{owner.name!r} failed: {raised._reason}", raised.rank) from None
        raise
    transaction.commit(owner)


class Channels:
    def __init__(
        self, name: str, team: Team, device: Device, transport: str, nbytes: int, timeout: float
    ) -> None:
        self._name = name
        self._team = team
        self._device = device
        self._transport = transport
        self._nbytes = nbytes
        self._timeout = timeout
        self._open: dict[Hashable, Channel] = {}
        self._eager_owners: list[Owner] = []

    def for_call(self, owner: Owner | None) -> Channel:
        """Opening is collective. Ranks pair their eager channels by order of first use."""
        key = self._device.stream() if owner is None else owner
        return self._open.get(key) or self._add(key, owner)

    def unreleased(self) -> list[Owner]:
        """The owners of eager channels that `close` has yet to release."""
        return [o for o in self._eager_owners if o.state in (State.COMMITTED, State.BROKEN)]

    def require_unused(self) -> None:
        users = sorted(repr(key.name) for key in self._open if isinstance(key, Owner))
        if users:
            raise UsageError(
                f"cannot close {self._name!r} while {', '.join(users)} has a channel of it. "
                "Close that CaptureSession first."
            )

    def close(self) -> None:
        if (owners := self.unreleased()) and (problems := transaction.close(*owners)):
            raise as_error(self._name, problems)

    @shielded
    def _add(self, key: Hashable, owner: Owner | None) -> Channel:
        if owner is not None:
            return self._open_for(key, owner)
        name = f"{self._name}/eager/{len(self._eager_owners)}"
        owner = Owner.outermost(name, self._team, self._device, self._timeout)
        self._eager_owners.append(owner)
        with alone(owner):
            return self._open_for(key, owner)

    def _open_for(self, key: Hashable, owner: Owner) -> Channel:
        def forget() -> None:
            if self._open.get(key) is channel:
                del self._open[key]

        channel = Channel(
            Mesh(owner, self._team, self._transport, self._nbytes), self._name, forget
        )
        channel.open()
        self._open[key] = channel
        return channel
