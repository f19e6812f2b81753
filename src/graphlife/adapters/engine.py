"""All that graphlife holds for one rank of an engine, from its boot to its shutdown."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import attrs
import torch
from torch.distributed import ProcessGroup

from graphlife.adapters.settings import Settings
from graphlife.audit.watch import Watch
from graphlife.comm.communicator import Communicator
from graphlife.core import events, transaction
from graphlife.core.auditing import default_mode
from graphlife.core.deadline import in_background
from graphlife.core.device import Device
from graphlife.core.errors import summarize
from graphlife.core.interrupts import shielded
from graphlife.core.ledger import ResourceInfo
from graphlife.core.owner import Owner, State, current_owner
from graphlife.core.release import as_error
from graphlife.core.session import CaptureSession, current_session
from graphlife.resources import disbanding, groups, holds

_C = TypeVar("_C", bound=Communicator)

_STUCK = 3.0
"""Seconds after a failure until a busy device is taken to wait for a peer that has left."""

_AT_SHUTDOWN = 10.0
"""Seconds for each wait then. Engines kill a rank that takes much longer."""


@attrs.define
class _Kept:
    """A `graphlife.Resource` that only keeps something of the engine's alive."""

    kind: str
    name: str
    nbytes: int
    subject: object

    def release(self) -> None:
        self.subject = None


class Engine:
    """Graphs that are captured outside its transactions are watched, and end with it too.

    Args:
        aborts: Gives a callable for each of the engine's own NCCL communicators, which aborts it.

    Attributes:
        channel_bytes: What the channels of one owner take.
    """

    def __init__(
        self,
        settings: Settings,
        device: torch.device,
        aborts: Callable[[], list[Callable[[], object]]],
    ) -> None:
        self.settings = settings
        self.device = device
        self.channel_bytes = 0
        self._aborts = aborts
        self._boots: list[CaptureSession] = []
        self._communicators: list[Communicator] = []
        self._watch = Watch(default_mode(), reports=False)
        self._has_aborted = False

    @contextlib.contextmanager
    def transaction(
        self, name: str, everyone: ProcessGroup, stage: ProcessGroup, *, disposable: bool = False
    ) -> Iterator[None]:
        """``everyone`` commits together. Only the ranks of a ``stage`` capture the same graphs."""
        self._retire_empty_boots()
        timeout = self.settings.timeout
        boot = CaptureSession(
            name, group=everyone, device=self.device, disposable=disposable, timeout=timeout
        )
        self._boots.append(boot)
        with self._entered(boot), contextlib.ExitStack() as inner:
            if stage.size() != everyone.size():
                inner.enter_context(self._entered(CaptureSession("stage", group=stage)))
            yield

    def owner(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Outside a transaction it does nothing. A name that is taken gets a number."""
        if (outer := current_owner()) is None:
            return contextlib.nullcontext()
        twins = sum(child.path[-1].partition("#")[0] == name for child in outer.children)
        return self._entered(CaptureSession(f"{name}#{twins + 1}" if twins else name))

    def keep(self, kind: str, name: str, subject: object) -> None:
        """Have the current owner keep ``subject`` until its graphs are gone."""
        if (session := current_session()) is not None:
            session.record(_Kept(kind, name, 0, subject))

    def keep_scratch(self, name: str, buffer: torch.Tensor) -> None:
        """Keep it for as long as the graph that is being captured, if one is."""
        if (owner := current_owner()) is None or (capture := owner.capture) is None:
            return
        key, where = (owner, id(buffer)), f"{name} at {buffer.data_ptr():#x}"
        info = ResourceInfo(holds.WORKSPACE, where, buffer.nbytes, owner.name)
        with holds.lock:
            hold = holds.find(key) or holds.Hold(key, info, owner, [buffer].clear)
            hold.serve(capture.graph, capture.on_end)

    def settle(self) -> None:
        """Wait for the device, as the engine is about to; but give up if a peer has failed."""
        if (owner := current_owner()) is not None and not owner.device.is_capturing():
            try:
                owner.wait_for_device()
            finally:  # now, since the engine may wait for the device on the error's way out
                self._after_failure(owner)

    def meet(self, purpose: str) -> None:
        """Go on only if all ranks have come this far, with the same graphs."""
        if (owner := current_owner()) is not None:
            self.settle()
            owner.agree(purpose)

    def adopt(self, communicator: _C) -> _C:
        """Open its eager channel now, so that the engine's memory profile includes that."""
        self._communicators.append(communicator)
        self.channel_bytes += communicator._open_channel()
        return communicator

    def can_communicate(self) -> bool:
        """A graph that only the watch owns cannot have a channel."""
        return current_owner() is not None or not torch.cuda.is_current_stream_capturing()

    def suspend(self) -> None:
        for boot in self._standing():
            boot.suspend()

    def resume(self) -> None:
        for boot in self._standing():
            boot.resume()

    @shielded
    def close(self) -> None:
        """It logs what has to be kept, and raises nothing, since the engine has more to close."""
        timeout = min(self.settings.timeout, _AT_SHUTDOWN)
        self._watch.close()
        owners = [boot._owner for boot in self._boots if boot.resources]
        for communicator in self._communicators:
            communicator._stop()
            owners += communicator._channels.unreleased()
        watched = self._watch._entries()
        self._unstick({o.device for o in owners} | disbanding.devices_of(watched), timeout)
        problems = transaction.release_early(watched, timeout)
        problems += transaction.close(*owners, timeout=timeout) if owners else []
        if problems:
            error = as_error("the engine", problems)
            if not isinstance(error, Exception):
                raise error
            events.error("adapter.unreleased", summarize(error))
        self._boots.clear()
        self._communicators.clear()

    def _standing(self) -> list[CaptureSession]:
        return [boot for boot in self._boots if boot.state in (State.COMMITTED, State.SUSPENDED)]

    def _retire_empty_boots(self) -> None:
        """An engine that captures again has dropped its old graphs, but not their channels."""
        for boot in self._standing():
            if not any(resource.kind == "graph" for resource in boot.resources):
                boot.close()
        self._boots = [boot for boot in self._boots if boot.resources]

    @contextlib.contextmanager
    def _entered(self, session: CaptureSession) -> Iterator[None]:
        with session:
            owner = session._owner
            owner.reports_losses = False  # an engine drops its caches on purpose
            owner.while_open.callback(functools.partial(self._after_failure, owner))
            yield

    def _after_failure(self, owner: Owner) -> None:
        if owner.abort is not None:
            self._unstick({owner.device}, min(_STUCK, owner.timeout))

    def _unstick(self, devices: set[Device], patience: float) -> None:
        """NCCL's kernels wait for ever, and the engine's next wait for the device would too."""
        if not self._has_aborted and disbanding.are_stuck(devices, patience):
            self._has_aborted = True
            for abort in self._aborts():
                in_background(abort)
            for group, backend in groups.nccl_backends().items():
                if backend._is_initialized():
                    disbanding.abort(group, "its kernel may wait for a rank that has left")
            events.warning("adapter.aborted", "aborting the engine's NCCL, as the device is stuck.")
