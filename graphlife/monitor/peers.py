"""Follows the other ranks: on this host in their own records, and on others through the store."""

import contextlib
import mmap
import os
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from graphlife._torch_compat import Store
from graphlife.core import events, processes
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.errors import summarize
from graphlife.monitor.diagnosis import Life, Position
from graphlife.monitor.record import Launch, Record, RecordError, Stage, Status
from graphlife.monitor.recorder import Recorder


class Address(NamedTuple):
    """Where a rank's record is. Ranks exchange these in the vote on a commit."""

    namespace: str
    pid: int
    descriptor: int
    process: str


class _Post(msgspec.Struct):
    status: Status
    launches: list[Launch]


class Peer:
    """A rank whose record this process cannot map, so that only its posts are known.

    Attributes:
        silence: Seconds for which its status has been read and has not changed.
    """

    def __init__(self, rank: int, address: Address) -> None:
        self.address = address
        self.status = Status(rank, address.process, 0.0)
        self.silence = 0.0
        self.launches: list[Launch] = []

    def note(self, status: Status, elapsed: float) -> None:
        self.silence = self.silence + elapsed if status.time == self.status.time else 0.0
        self.status = status

    def position(self, patience: float) -> Position:
        life = self._last_word() or (Life.SILENT if self.silence >= patience else Life.ALIVE)
        return Position(self.status.rank, life, self.launches)

    def _last_word(self) -> Life | None:
        if self.status.is_faulted:
            return Life.FAULTED
        return Life.EXITED if self.status.stage is Stage.EXITED else None


class LocalPeer(Peer):
    """A rank on this host. Its record can be read while it is stopped, and after its death."""

    def __init__(self, rank: int, address: Address) -> None:
        super().__init__(rank, address)
        with Path(f"/proc/{address.pid}/fd/{address.descriptor}").open("rb") as file:
            self._record = Record(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        self.has_died = False

    def refresh(self, elapsed: float) -> None:
        status = self.status
        has_ended = processes.has_ended(*self.address[:2])  # first, so that its stage is its last
        with contextlib.suppress(RecordError):  # it is being written
            status = self._record.status()
        self.note(status, elapsed)
        self.has_died = has_ended and status.stage is Stage.SERVING

    def is_stuck(self, seconds: float) -> bool:
        """Return whether it has a stall that its own monitor cannot run to report."""
        if self.silence < seconds or self.status.stage is not Stage.SERVING:
            return False
        position = self.position(seconds)
        return position.life is Life.STOPPED or position.can_stall

    def position(self, patience: float) -> Position:
        self.launches = self._record.launches()
        position = super().position(patience)
        if self._last_word():
            return position
        if processes.has_ended(*self.address[:2]):
            return position._replace(life=Life.DEAD if self.has_died else Life.EXITED)
        if self.silence and processes.is_stopped(self.address.pid):
            return position._replace(life=Life.STOPPED)
        # A launch that blocks may hold the GIL, and a rank that has closed has no monitor.
        is_explained = position.waits_in or self.status.stage is Stage.CLOSED
        return position._replace(life=Life.ALIVE) if is_explained else position


class Peers:
    """The ranks with which this process has committed graphs.

    A group that lies on one host never uses its store here.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._peers: dict[int, Peer] = {}
        self._boards: dict[StoreGroup, _Board] = {}

    @property
    def all(self) -> list[Peer]:
        return [*self._peers.values()]

    @property
    def local(self) -> list[LocalPeer]:
        return [peer for peer in self.all if isinstance(peer, LocalPeer)]

    def add(self, group: StoreGroup, addresses: Mapping[int, Address]) -> None:
        for rank, address in addresses.items():
            if rank not in self._peers or self._peers[rank].address != address:
                self._peers[rank] = _reach(rank, address)
            if not isinstance(peer := self._peers[rank], LocalPeer):
                self._boards.setdefault(group, _Board(group)).peers[rank] = peer

    def refresh(self, own: Status, elapsed: float, period: float, reads_posts: bool) -> None:
        for peer in self.local:
            peer.refresh(elapsed)
        for board in [*self._boards.values()]:
            board.refresh(own, self._recorder, elapsed, period, reads_posts)

    def clear(self) -> None:
        """Forget them all. A store call is awaited, since Python must not end while one runs."""
        deadline = Deadline(GRACE)
        for board in self._boards.values():
            if board.call is not None:
                deadline.wait(board.call)
        self._peers, self._boards = {}, {}


def _reach(rank: int, address: Address) -> Peer:
    if address.namespace == processes.this_process()[0]:
        with contextlib.suppress(OSError, ValueError, RecordError):  # it runs as another user
            return LocalPeer(rank, address)
    return Peer(rank, address)


class _Board:
    """One key for each rank in a group's store. A rank reads the others' only while it waits."""

    def __init__(self, group: StoreGroup) -> None:
        self.peers: dict[int, Peer] = {}
        self.call: Future[dict[int, bytes]] | None = None
        self._group = group
        self._posted = Status(group.rank, "", 0.0)
        self._has_failed = False

    def refresh(
        self, own: Status, recorder: Recorder, elapsed: float, period: float, reads: bool
    ) -> None:
        posts = self._collect()
        for rank, peer in self.peers.items():
            post = msgspec.json.decode(posts[rank], type=_Post) if rank in posts else None
            if post is not None and post.status.process == peer.address.process:
                peer.launches = post.launches
                peer.note(post.status, elapsed)
            else:
                peer.note(peer.status, elapsed)
            peer.silence *= reads
        is_news = own.has_reported != self._posted.has_reported
        is_due = is_news or own.time - self._posted.time >= period
        if is_due and self.call is None and not self._has_failed and own.stage is Stage.SERVING:
            self._posted = own
            text = msgspec.json.encode(_Post(own, recorder.recent()))
            wanted = [*self.peers] if reads else []
            self.call = self._group.start(lambda store: self._exchange(store, text, wanted))

    def _collect(self) -> dict[int, bytes]:
        if self.call is None or not self.call.done():
            return {}
        call, self.call = self.call, None
        if (error := call.exception()) is None:
            return call.result()
        self._has_failed = True
        events.info("store.silent", error=summarize(error))
        return {}

    def _exchange(self, store: Store, text: Any, wanted: list[int]) -> dict[int, bytes]:
        store.set(_key(self._group.rank), text)
        return {rank: store.get(_key(rank)) for rank in wanted if store.check([_key(rank)])}


def _key(rank: int) -> str:
    return f"graphlife/monitor/{rank}"


def own_address(recorder: Recorder, process: str) -> Address:
    return Address(processes.this_process()[0], os.getpid(), recorder.descriptor, process)
