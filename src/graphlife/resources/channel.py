"""A channel: one region per rank, mapped by all, for one ordered sequence of collectives."""

import enum
from collections.abc import Callable

from graphlife.core import events, faults
from graphlife.core.ballot import Ballot
from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.device import Mailbox, Region
from graphlife.core.errors import CaptureAborted, ChannelBroken, DeadlineExceeded
from graphlife.core.ledger import Entry, Phase, ResourceInfo, Step
from graphlife.core.manifest import Item
from graphlife.core.owner import Owner
from graphlife.core.rounds import StoreLost, name_ranks
from graphlife.core.team import Team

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


class Channel:
    """Lives in its owner's ledger from before it takes anything, so a failed opening is undone.

    Attributes:
        regions: Every rank's region, in the group's order.
    """

    def __init__(
        self, owner: Owner, team: Team, name: str, data_bytes: int, on_retire: Callable[[], object]
    ) -> None:
        self.owner = owner
        self.name = name
        self.index = team.ranks.index(team.rank)
        self.regions: list[Region] = []
        self.mailbox: Mailbox
        self._group = team.ranks
        self._ranks = tuple(sorted(team.ranks))
        self._on_retire = on_retire
        self._imports: dict[int, Region] = {}
        self._held: list[Region | Mailbox] = []
        self._unmapped: Ballot | None = None
        self._may_be_mapped = False
        self._is_usable = False
        self._is_reported = False
        self._last_use: tuple[object, int] | None = None

        granularity = owner.device.granularity
        self._nbytes = -(-(HEADER_BYTES + data_bytes) // granularity) * granularity
        self._entry = Entry(
            ResourceInfo("channel", name, self._nbytes, owner.name),
            [
                Step(Phase.IMPORTS, self._unmap),
                Step(Phase.IMPORTS, self._report_unmapped),
                Step(Phase.AGREE, self._await_peers),
                Step(Phase.EXPORTS, self._free),
            ],
            ranks=self._ranks,
            retire=self._retire,
            cancel=self._cancel,
            check=self.check,
        )

    def open(self) -> None:
        """Collective, and legal inside a capture. After a failure the owner cannot commit."""
        self.owner.raise_if_doomed()
        self.owner.add(self._entry)
        try:
            self._connect()
        except BaseException as error:
            if not isinstance(error, CaptureAborted):
                error.add_note(f"It was raised while {self} was being opened.")
            self.owner.doom(error)
            raise
        self._is_usable = True
        self.owner.manifest.append(Item(f"channel {self.name!r}", self._ranks))
        events.info("channel.opened", ranks=self._group, **self._entry.fields())

    def admit(self, capture: object) -> None:
        """Let the next collective in: after the last one, even if that ran on another stream."""
        self.check()
        stream = self.owner.device.stream()
        match self._last_use:
            case (earlier, other) if earlier is capture and other != stream:
                self.owner.device.follow(other)
        self._last_use = (capture, stream)

    def check(self) -> None:
        """Raise `ChannelBroken` if a collective has given up. It does not wait for the device."""
        if self._is_usable and (self.mailbox.error.value or self.mailbox.cancel.value):
            raise self._report()

    def __str__(self) -> str:
        return f"channel {self.name!r} of {self.owner.name!r}"

    def _connect(self) -> None:
        owner, device = self.owner, self.owner.device
        faults.reach("channel.export")
        self.mailbox = device.mailbox()
        self._held.append(self.mailbox)
        own = device.export(self._nbytes, Deadline(owner.timeout))
        self._held.append(own)

        self._may_be_mapped = True
        try:
            met = owner.agree(
                f"the opening of channel {self.name!r}", own.handle, ranks=self._ranks
            )
        except CaptureAborted:
            self._may_be_mapped = isinstance(owner.abort, StoreLost)  # else nobody got the handle
            raise
        self._unmapped = Ballot(owner.rounds.team, self._ranks, f"{met.key}/unmapped")

        for index, rank in enumerate(self._group):
            if index != self.index:
                faults.reach("channel.import")
                self._imports[index] = device.attach(met.payloads[rank])
        owner.agree(f"the mapping of channel {self.name!r}", ranks=self._ranks)
        self.regions = [self._imports.get(index, own) for index in range(len(self._group))]

    def _report(self) -> ChannelBroken:
        failure, index = divmod(self.mailbox.error.value, 1 << 8)
        peer = self._group[index] if failure else None
        error = ChannelBroken(
            f"{self} is broken: {_CAUSES[failure].format(peer)}, and results since then are NaN. "
            "See that rank's log; then close the channel's owner on all ranks, and make a new one.",
            peer,
        )
        error._is_overdue = failure in (Failure.TIMEOUT, Failure.CANCELLED)
        if not self._is_reported:
            self._is_reported = True
            events.error("channel.broken", error.args[0], peer=peer, **self._entry.fields())
        return error

    def _retire(self) -> None:
        if self._is_usable and self.mailbox.error.value and not self.mailbox.cancel.value:
            self._report()  # no later call will
        self._is_usable, self._last_use = False, None
        self._on_retire()

    def _cancel(self) -> None:
        if self._is_usable:
            self.mailbox.cancel.value = 1

    def _unmap(self, deadline: Deadline) -> None:
        self.regions = []
        for index, region in list(self._imports.items()):
            # So that a peer whose kernel waits for this rank stops now, not at its deadline.
            region.store(4 * self.index, 0, Deadline(max(GRACE, self.owner.timeout)))
            region.close()
            del self._imports[index]

    def _report_unmapped(self, deadline: Deadline) -> None:
        if self._unmapped is not None:
            self._unmapped.arrive()

    def _await_peers(self, deadline: Deadline) -> None:
        if not self._may_be_mapped:
            return
        if self._unmapped is None:
            raise DeadlineExceeded("the store failed as it opened, so any peer may still map it")
        if not self._unmapped.all_arrived(deadline):
            missing = self._unmapped.missing()
            self.owner.rounds.team.absent.update(missing)
            raise DeadlineExceeded(
                f"{name_ranks(missing) or 'a peer'} may still map it after {deadline.seconds:g} s"
            )

    def _free(self, deadline: Deadline) -> None:
        while self._held:
            self._held[-1].close()
            self._held.pop()
