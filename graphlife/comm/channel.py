"""A channel: shared memory for one ordered sequence of collectives."""

import enum
from collections.abc import Callable

from graphlife.comm.symmetric_buffer import SymmetricBuffer
from graphlife.core import events, faults
from graphlife.core.consensus.manifest import Item
from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.device import StatusFlags
from graphlife.core.errors import CaptureAborted, ChannelBroken, HandleGone
from graphlife.core.graph import GraphRecord
from graphlife.core.ledger import Entry, Phase, ResourceInfo, Step

MAX_RANKS = 8

# A region starts with a header. Its first words, one per rank of the group, are cleared when that
# rank will send nothing more. The rest of the header, from PROTOCOL_OFFSET, is the collective's.
PROTOCOL_OFFSET = 128
HEADER_BYTES = 4096


class Failure(enum.IntEnum):
    """Why a collective gave up. The error word is ``failure << 8 | peer's index``."""

    TIMEOUT = 1
    PEER_LEFT = 2
    CANCELLED = 3
    OTHER_SIZE = 4


_CAUSES = {
    0: "the wait for this rank's device ran out",
    Failure.TIMEOUT: "rank {} did not send its part in time",
    Failure.PEER_LEFT: "rank {} left it before sending its part",
    Failure.CANCELLED: "rank {} did not send its part in time",
    Failure.OTHER_SIZE: "rank {} sent a tensor of another size",
}
_LOGGED_CAUSES: dict[int, str] = {Failure.PEER_LEFT: "peer_left", Failure.OTHER_SIZE: "other_size"}


class Channel:
    """Lives in its owner's ledger from before it takes anything, so a failed opening is undone."""

    def __init__(self, mesh: SymmetricBuffer, name: str, on_retire: Callable[[], object]) -> None:
        self.mesh = mesh
        self.scope = mesh.scope
        self.name = name
        self._on_retire = on_retire
        self._is_usable = False
        self._is_reported = False
        self._last_use: tuple[object, int] | None = None
        self._entry = Entry(
            ResourceInfo("channel", name, mesh.nbytes, self.scope.name),
            [Step(Phase.IMPORTS, self._leave), *mesh.release_steps()],
            ranks=mesh.ranks,
            retire=self._retire,
            cancel=self._cancel,
            check=self.check,
        )

    @property
    def flags(self) -> StatusFlags:
        return self.mesh.flags

    def open(self) -> None:
        """Collective, and legal inside a capture. After a failure the owner cannot commit."""
        self.scope.raise_if_failed()
        self.scope.add(self._entry)
        try:
            self._connect()
        except BaseException as error:
            if not isinstance(error, CaptureAborted):
                error.add_note(f"It was raised while {self} was being opened.")
            self.scope.mark_failed(error)
            raise
        self._is_usable = True
        self.scope.manifest.append(Item(f"channel {self.name!r}", self.mesh.ranks))
        events.info("channel.opened", ranks=self.mesh.group, **self._entry.fields())

    def admit(self, capture: GraphRecord | None) -> None:
        """Let the next collective in: after the last one, even if that ran on another stream."""
        self.check()
        stream = self.scope.device.stream()
        match self._last_use:
            case (earlier, other) if earlier is capture and other != stream:
                self.scope.device.wait_stream(other)
        self._last_use = (capture, stream)
        if capture is not None:
            capture.checks.add(self.check, self.flags.error)
            capture.held.add(self._entry.serial)

    def check(self) -> None:
        """Raise `ChannelBroken` if a collective has given up. It does not wait for the device."""
        if self._is_usable and (self.flags.error.value or self.flags.cancel.value):
            raise self._report()

    def __str__(self) -> str:
        return f"channel {self.name!r} of {self.scope.name!r}"

    def _connect(self) -> None:
        faults.reach("channel.export")
        self.mesh.export()
        for index, handle in self.mesh.trade(f"the opening of channel {self.name!r}").items():
            faults.reach("channel.import")
            self._attach(index, handle)
        self.scope.agree(f"the mapping of channel {self.name!r}", ranks=self.mesh.ranks)

    def _attach(self, index: int, handle: str) -> None:
        try:
            self.mesh.attach(index, handle)
        except HandleGone as error:
            peer = self.mesh.group[index]
            raise ChannelBroken(
                f"the memory of rank {peer} is gone ({error.args[0]}). See why that rank died.",
                peer,
            ) from error

    def _report(self) -> ChannelBroken:
        failure, index = divmod(self.flags.error.value, 1 << 8)
        peer = self.mesh.group[index] if failure else None
        error = ChannelBroken(
            f"{self} is broken: {_CAUSES[failure].format(peer)}, and results since then are NaN. "
            "See that rank's log; then close the channel's owner on all ranks, and make a new one.",
            peer,
        )
        error._is_overdue = failure in (Failure.TIMEOUT, Failure.CANCELLED)
        if not self._is_reported:
            self._is_reported = True
            cause, fields = _LOGGED_CAUSES.get(failure, "timeout"), self._entry.fields()
            events.error("channel.broken", error.args[0], peer=peer, cause=cause, **fields)
        return error

    def _retire(self) -> None:
        if self._is_usable and self.flags.error.value and not self.flags.cancel.value:
            self._report()  # no later call will
        self._is_usable, self._last_use = False, None
        self._on_retire()

    def _cancel(self) -> None:
        if self._is_usable:
            self.flags.cancel.value = 1

    def _leave(self, deadline: Deadline) -> None:
        """So that a peer whose kernel waits for this rank stops now, not at its deadline."""
        for region in self.mesh.imports.values():
            region.store(4 * self.mesh.index, 0, Deadline(max(GRACE, self.scope.timeout)))
