"""The thread that watches this rank's record and its peers', and logs stalls and device faults.

It runs while a session has graphs or an engine serves. It reports, and stops nothing.
"""

import contextlib
import functools
import multiprocessing.util
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from graphlife.core import events
from graphlife.core.deadline import GRACE, Deadline, in_background
from graphlife.core.device import Device
from graphlife.core.errors import summarize
from graphlife.core.identity import global_rank, process_id
from graphlife.core.scope import Scope, State
from graphlife.monitor import crash
from graphlife.monitor.diagnosis import Life, Position, diagnose
from graphlife.monitor.peers import Peer, Peers
from graphlife.monitor.record import Launch, Stage, Status
from graphlife.monitor.recorder import Recorder
from graphlife.monitor.usage import counts

TICK = 0.25
_LONGEST_TICK = 2.0  # so that a pause of the whole job does not count as waiting
_TICKS_FOR_A_SAVE = 4
_TICKS_BEFORE_A_REPORT = 2
"""Ranks that see the same stall agree meanwhile on who logs it. All may also be getting killed."""
_SLOW = 0.1  # seconds after which an unfinished launch has each tick ask for a fault


class Monitor:
    """One for each process: see `monitor`.

    Attributes:
        oldest: This rank's oldest unfinished launch, as of the last tick.
        listeners: Called on the monitor's thread, about once a second.
    """

    def __init__(self) -> None:
        self.recorder = Recorder()
        self.peers = Peers(self.recorder)
        self.oldest: Launch | None = None
        self.listeners: list[Callable[[], None]] = []
        self._stall = 0.0
        self._holders: weakref.WeakSet[object] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._stop: threading.Event | None = None  # of the running thread
        self._closing = 0
        self._waited = 0.0
        self._stalled_ticks = 0
        self._is_known = self._has_reported = self._is_faulted = self._is_blind = False
        self._is_for_good = False  # a shutdown has begun, whose abort of NCCL ends kernels too
        self._probe: Future[tuple[Device, str] | None] | None = None
        self._saved = -1
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has forked.
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def hold(self, holder: object, stall: float) -> None:
        """Run until `release`, or until ``holder`` is dropped, or is a scope that owns nothing."""
        with self._locked():
            self._holders.add(holder)
            self._stall = stall
            self._write_status()
            if self._stop is None:
                self._stop = threading.Event()
                in_background(functools.partial(self._run, self._stop))

    def release(self, holder: object) -> None:
        with self._locked():
            self._holders.discard(holder)
            if self._stop is not None and not self._is_held():
                self._end(Stage.CLOSED)

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Tell the peers that this rank's end is no longer a surprise."""
        with self._locked():
            if self._has_reported:
                self._tick(0, saves=False)  # in case the stall has just ended
            self._closing += 1
            self._is_for_good = self._has_reported
            self.look_for_fault()
        try:
            yield
        finally:
            self._closing -= 1

    def look_for_fault(self) -> None:
        """Ask the device now, since the process may not live to the next tick."""
        with self._locked():
            if self._stop is not None:
                self._ask_for_fault(GRACE)
                self._write_status()

    def _run(self, stop: threading.Event) -> None:
        before, ticks = time.monotonic(), 0
        try:
            while not stop.wait(TICK):
                with self._lock:
                    if stop.is_set():
                        return
                    now, ticks = time.monotonic(), ticks + 1
                    self._tick(min(now - before, _LONGEST_TICK), ticks % _TICKS_FOR_A_SAVE == 0)
                    before = now
        except Exception as error:  # noqa: BLE001 - logged
            message = f"the monitor has ended with {summarize(error)}. Serving goes on unwatched."
            events.error("monitor.failed", message, trace=traceback.format_exc())

    def _tick(self, elapsed: float, saves: bool) -> None:
        if not self._is_held():
            self._end(Stage.CLOSED)
            return
        before, self.oldest = self.oldest, self.recorder.oldest_unfinished()
        has_moved = not (before and self.oldest) or _place(before) != _place(self.oldest)
        self._waited = 0.0 if has_moved else self._waited + elapsed
        is_slow = self.oldest is not None and time.time() - self.oldest.time > _SLOW
        if saves or is_slow or self.recorder.has_failed:
            self._ask_for_fault(TICK / 5)
        is_near = self._waited > max(self._stall / 4, self._stall - 2 * self._patience)
        period = min(1, self._stall / 8)
        self.peers.refresh(self._status(), elapsed, period, is_near and not self._is_known)
        self._judge()
        self._write_status()
        if saves:
            self._save_usage()

    def _judge(self) -> None:
        """Log a stall once. Of the ranks that see it, the first one does."""
        stall, local = self._stall, self.peers.local
        if self._waited < stall and not any(p.has_died or p.is_stuck(stall) for p in local):
            if self._has_reported and not self._is_for_good:
                seconds = self._stall + self._stalled_ticks * TICK
                message = f"the ranks have gone on, after about {seconds:.0f} s."
                events.warning("stall.ended", message, seconds=seconds)
            self._forget_stall()
            return
        self._stalled_ticks += 1
        self._is_for_good |= any(peer.status.stage is Stage.CLOSING for peer in self.peers.all)
        self._is_known |= any(peer.status.has_reported for peer in self.peers.all)
        is_first = not any(map(self._will_report, self.peers.all))
        if self._stalled_ticks > _TICKS_BEFORE_A_REPORT and is_first:
            self._report()

    def _forget_stall(self) -> None:
        self._stalled_ticks = 0
        self._is_known = self._has_reported = self._is_for_good = False

    def _will_report(self, peer: Peer) -> bool:
        """A post from another host is a little behind, so a wait that is nearly a stall counts."""
        status = peer.status
        sees_it = status.sees_stall or status.waited > self._stall - self._patience
        is_able = peer.silence < self._patience and not status.is_faulted
        return status.rank < global_rank() and sees_it and is_able

    @property
    def _patience(self) -> float:
        """Seconds after which a peer's monitor counts as silent."""
        return min(3, self._stall / 2)

    def _report(self) -> None:
        self._is_known |= self._is_faulted or any(p.status.has_reported for p in self.peers.all)
        if self._is_known:
            return
        own = Position(global_rank(), Life.ALIVE, self.recorder.record.launches())
        positions = sorted([own, *(peer.position(self._patience) for peer in self.peers.all)])
        if all(each.life is Life.ALIVE and not each.can_stall for each in positions):
            return  # it has just ended
        self._is_known = self._has_reported = True
        found = diagnose(positions, self.recorder.ranks)
        events.error(
            "stall.found",
            f"{found.text} {found.remedy}",
            cause=found.cause,
            culprit=found.culprit,
            session=found.launch.owner if found.launch else "",
            graph=found.launch.label if found.launch else "",
            seconds=self._waited,
        )

    def _ask_for_fault(self, seconds: float) -> None:
        """Ask on another thread, since the driver of a hung device may block any call."""
        if self._is_faulted:
            return
        if self._probe is None:
            self._probe = in_background(functools.partial(_first_fault, self.recorder.devices))
        if not Deadline(seconds).wait(self._probe):
            return
        probe, self._probe = self._probe, None
        if found := probe.result():
            self._is_faulted = True
            crash.log_fault(*found, self.recorder.record.launches())
        elif self.recorder.has_failed and not self._is_blind:
            self._is_blind = True
            message = "the driver does not mark finished replays, so stalls may go unseen."
            events.warning("monitor.blind", message)

    def _status(self, stage: Stage | None = None) -> Status:
        return Status(
            rank=global_rank(),
            process=process_id(),
            time=time.time(),
            stage=stage or (Stage.CLOSING if self._closing else Stage.SERVING),
            waited=self._waited,
            sees_stall=self._stalled_ticks > 0,
            has_reported=self._has_reported,
            is_faulted=self._is_faulted,
        )

    def _write_status(self, stage: Stage | None = None) -> None:
        self.recorder.write_status(self._status(stage))

    def _save_usage(self) -> None:
        if self._saved != (latest := self.recorder.latest):
            self._saved = latest
            self.recorder.write_usage(counts.usage())
        for listener in self.listeners:
            listener()

    def _is_held(self) -> bool:
        return any(
            not isinstance(each, Scope) or each.entries or each.state is State.OPEN
            for each in list(self._holders)
        )

    def _end(self, stage: Stage) -> None:
        """Take a last look, save the record, and end the thread."""
        if self._stop is not None:
            self._stop.set()
        self._stop = None
        for peer in self.peers.local:
            peer.refresh(0)
        if any(peer.has_died for peer in self.peers.local):
            self._report()
        self._saved = -1
        self._save_usage()
        self._write_status(stage)
        self.recorder.close_copy()
        self.peers.clear()
        self._forget_stall()

    def _at_exit(self) -> None:
        with self._locked():
            if self._stop is not None:
                self._ask_for_fault(GRACE)
                self._end(Stage.EXITED if self._is_held() else Stage.CLOSED)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Wait for a running tick, but not for one that a hung file system holds up."""
        is_locked = self._lock.acquire(timeout=2 * GRACE)
        try:
            yield
        finally:
            if is_locked:
                self._lock.release()


def _place(launch: Launch | None) -> object:
    return launch and (launch.number, launch.progress)


def _first_fault(devices: list[Device]) -> tuple[Device, str] | None:
    return next(((device, error) for device in devices if (error := device.fault())), None)


@functools.cache
def monitor() -> Monitor:
    """Return this process's monitor, which is made at the first call."""
    return Monitor()


def existing() -> Monitor | None:
    return monitor() if monitor.cache_info().currsize else None


os.register_at_fork(after_in_child=monitor.cache_clear)
