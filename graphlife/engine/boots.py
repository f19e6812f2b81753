"""All that graphlife holds for one rank of an engine, from its boot to its shutdown."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import attrs
import torch
from torch.distributed import ProcessGroup

from graphlife._session import CaptureSession
from graphlife._watch import Watch
from graphlife.comm.communicator import Communicator
from graphlife.core import events, keepalive, transaction
from graphlife.core.consensus.manifest import Ranks
from graphlife.core.consensus.sequence import name_ranks
from graphlife.core.deadline import GRACE
from graphlife.core.errors import GraphlifeError, summarize
from graphlife.core.graph import ReplayChecks
from graphlife.core.interrupts import shielded
from graphlife.core.ledger import ResourceInfo
from graphlife.core.release import as_error
from graphlife.core.scope import ENDED, Scope, State, current_scope, innermost
from graphlife.core.settings import Mode, default_mode
from graphlife.devices.selection import resolve
from graphlife.engine import peers
from graphlife.engine.aborter import LAST_WAIT, Rescue
from graphlife.engine.communicators import Natives
from graphlife.engine.settings import Settings
from graphlife.nccl import teardown
from graphlife.sleep import suspension

_T = TypeVar("_T")


@attrs.define
class _Kept:
    """A `graphlife.Resource` that only keeps one of the engine's communicators alive."""

    kind = "communicator"
    nbytes = 0
    name: str
    subject: object

    def release(self) -> None:
        self.subject = None


def is_nvidia(device_type: str) -> bool:
    """ROCm's devices are called ``cuda`` too."""
    return device_type == "cuda" and torch.version.cuda is not None


class Engine:
    """Graphs that are captured outside its transactions are watched, and end with it too.

    Attributes:
        channel_bytes: What the channels of one owner take.
    """

    def __init__(self, settings: Settings, device: torch.device, natives: Natives) -> None:
        self.settings = settings
        self.device = device
        self.channel_bytes = 0
        self._device = resolve(device, "the engine")
        self._natives = natives
        self._rescue = Rescue(natives)
        self._paused: set[str] = set()
        self._boots: list[CaptureSession] = []
        self._sleepers: dict[Scope, Scope] = {}
        self._peers: dict[int, tuple[str, int]] = {}
        self._communicators: list[Communicator] = []
        self._watch = Watch(default_mode(), reports=False)
        self._has_failed = False

    def introduce(self, everyone: ProcessGroup) -> None:
        """Learn the ranks' processes, so that `close` waits for none that has died. Collective."""
        if everyone.size() > 1:
            self._peers = self._poll("start", everyone, peers.this_process)

    @contextlib.contextmanager
    def transaction(
        self,
        name: str,
        everyone: ProcessGroup,
        stage: ProcessGroup,
        *,
        disposable: bool = False,
        stages_sleep_apart: bool = False,
    ) -> Iterator[None]:
        """``everyone`` commits together. Only the ranks of a ``stage`` capture the same graphs."""
        timeout = self.settings.timeout
        boot = CaptureSession(
            name, group=everyone, device=self.device, disposable=disposable, timeout=timeout
        )
        self._boots.append(boot)
        try:
            with self._entered(boot), contextlib.ExitStack() as inner:
                self._retire_empty_boots(boot._scope)
                self._boots = [each for each in self._boots if each.state not in ENDED]
                kept = self._keep_natives(boot, set())
                if stage.size() != everyone.size():
                    inner.enter_context(self._entered(part := CaptureSession("stage", group=stage)))
                    if stages_sleep_apart:
                        self._sleepers[boot._scope] = part._scope
                yield
                inner.close()
                self._keep_natives(boot, kept)  # some are made at their first use
        except BaseException:
            self._has_failed = True
            raise

    def owner(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Outside a transaction it does nothing. A name that is taken gets a number."""
        if (outer := current_scope()) is None:
            return contextlib.nullcontext()
        twins = sum(child.path[-1].partition("#")[0] == name for child in outer.children)
        return self._entered(CaptureSession(f"{name}#{twins + 1}" if twins else name))

    @contextlib.contextmanager
    def outside_sessions(self) -> Iterator[None]:
        """Graphs that are captured inside are only watched, so ranks may differ in them."""
        token = innermost.set(None)
        try:
            yield
        finally:
            innermost.reset(token)

    def replay_check(self) -> Callable[[], None]:
        """The checks of the graph that was captured last, for an engine that launches it itself."""
        scope = current_scope()
        last = next(reversed(scope.graphs.values()), None) if scope else None
        return (last.checks if last else ReplayChecks()).run

    def count_graphs(self) -> collections.Counter[str]:
        """The live graphs of each owner."""
        held = (resource for boot in self._boots for resource in boot.resources)
        return collections.Counter(each.owner for each in held if each.kind == "graph")

    def keep_scratch(self, name: str, buffer: torch.Tensor) -> None:
        """Keep it for as long as the graph that is being captured, if one is."""
        if (scope := current_scope()) is None or (capture := scope.capture) is None:
            return
        key, where = (scope, id(buffer)), f"{name} at {buffer.data_ptr():#x}"
        info = ResourceInfo(keepalive.WORKSPACE, where, buffer.nbytes, scope.name)
        with keepalive.lock:
            hold = keepalive.find(key) or keepalive.KeepAlive(key, info, scope, [buffer].clear)
            hold.retain_for(capture)

    def settle(self) -> None:
        """Wait for the device, as the engine is about to; but give up if a peer has failed."""
        scope = current_scope()
        if scope is not None and len(scope.root.ranks) > 1 and not scope.device.is_capturing():
            try:
                scope.wait_for_device()
            finally:  # now, since the engine may wait for the device on the error's way out
                self._rescue.if_failed(scope)

    def settled(self, forward: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
        """A warm-up's NCCL may wait for a rank that has failed, and so would the engine."""
        result = forward(*args, **kwargs)
        self.settle()
        return result

    def meet(self, purpose: str, ranks: Iterable[int] | None = None) -> bool:
        """Go on only if ``ranks`` have come this far; by default all, and with the same graphs.

        Returns false at once if no open transaction holds them all.
        """
        if (scope := current_scope()) is None:
            return False
        among = tuple(sorted(scope.ranks if ranks is None else ranks))
        if not set(among) <= set(scope.ranks):
            return False
        self.settle()
        scope.agree(purpose, ranks=among, compare=ranks is None)
        return True

    def is_unanimous(self, question: str, group: ProcessGroup, answer: bool) -> bool:
        """Between transactions. It raises on all ranks if one of them can serve no more."""

        def checked() -> bool:
            if self._rescue.has_aborted or any(boot.state is State.BROKEN for boot in self._boots):
                raise GraphlifeError(
                    "a failed capture has left this rank's device or its collectives unusable. "
                    "Restart the engine."
                )
            return answer

        return all(self._poll(question, group, checked).values())

    def vouches_for(self, session: CaptureSession | None) -> bool:
        """Whether the audit shows that the engine still has all that these graphs point at."""
        if session is None or session.state is not State.COMMITTED:
            return False
        return session._scope.audit is not Mode.OFF and not session.verify()

    def recover(self, group: ProcessGroup, old: CaptureSession | None) -> bool:
        """After a failed recapture, whether all ranks can return to the graphs of ``old``."""
        is_kept = self.is_unanimous("the recovery", group, self.vouches_for(old))
        way = "with the old graphs" if is_kept else "without graphs"
        events.warning("adapter.recovered", f"decoding goes on {way}.", graphs=is_kept)
        return is_kept

    @contextlib.contextmanager
    def guarding(
        self, capture: Callable[[Any], contextlib.AbstractContextManager[object]], custom: Any
    ) -> Iterator[None]:
        """Enter ``capture(custom)``, the scope of the engine's custom all-reduce.

        Unless it is disabled, it leaves by trading its buffers' handles in a collective. Those of
        a failed capture stay on its list, so it takes no part in a later one.
        """
        was_disabled = custom.disabled
        custom.disabled = is_out = was_disabled or self._has_failed
        if is_out and not was_disabled:
            message = "leaving the custom all-reduce out of these graphs, since a capture failed."
            events.warning("adapter.excluded", message)
        try:
            with capture(custom):
                try:
                    yield
                    if not is_out:
                        self.meet("the registration of the custom all-reduce's buffers")
                except BaseException:
                    custom.disabled = True
                    raise
        finally:
            custom.disabled = was_disabled

    def adopt(self, communicator: Communicator) -> None:
        """Open its eager channel now, so that the engine's memory profile includes that."""
        self._communicators.append(communicator)
        self.channel_bytes += communicator._open_channel()

    def can_communicate(self) -> bool:
        """A graph that only the watch owns cannot have a channel."""
        return current_scope() is not None or not self._device.is_capturing()

    @shielded
    def pause(self, tags: Iterable[str]) -> set[str]:
        """Call it before the memory with these tags goes. Returns those that were awake."""
        for scopes in self._sleeping_together():
            suspension.suspend(*scopes)
        awake = set(tags) - self._paused
        self._paused |= awake
        return awake

    @shielded
    def wake(self, tags: Iterable[str] | None) -> None:
        """Call it once they (by default all) are back. The graphs resume with the last."""
        self._paused -= self._paused if tags is None else set(tags)
        for scopes in () if self._paused else self._sleeping_together():
            suspension.resume(*scopes)

    @shielded
    def close(self, timeout: float = LAST_WAIT) -> None:
        """It logs what has to be kept, and raises nothing, since the engine has more to close.

        Args:
            timeout: Seconds for each wait. A rank whose process has ended is not waited for.
        """
        timeout = min(self.settings.timeout, timeout)
        ended = sorted(rank for rank, process in self._peers.items() if peers.has_ended(*process))
        timeout = min(timeout, GRACE) if ended else timeout
        events.info("adapter.closing", ended=ended)
        self._watch.close()
        scopes = [boot._scope for boot in self._boots if boot.resources]
        for communicator in self._communicators:
            communicator._stop()
            scopes += communicator._channels.unreleased()
        watched = self._watch._entries()
        self._rescue.unstick({o.device for o in scopes} | teardown.devices_of(watched), timeout)

        # What needs no peer goes first, so that its time is not taken from the wait for them.
        entries = [entry for scope in scopes for entry in scope.live_entries()]
        problems = transaction.release_early(watched + [e for e in entries if not e.ranks], timeout)
        if ended:  # vLLM would abort them one by one, and wait up to 5 s for each
            self._rescue.abort_natives()
        if dead := {rank for entry in entries for rank in entry.ranks} & {*ended}:
            message = (
                f"{name_ranks(sorted(dead))} died, so the channels are left to this process's "
                "exit. Look for the cause in the engine's log and the kernel's."
            )
            events.error("adapter.unreleased", message, ended=sorted(dead))
        elif scopes:
            problems += transaction.close(*scopes, timeout=timeout)
        if problems:
            error = as_error("the engine", problems)
            if not isinstance(error, Exception):
                raise error
            events.error("adapter.unreleased", summarize(error))
        self._boots.clear()
        self._sleepers.clear()
        self._communicators.clear()

    def close_before(self, shutdown: Callable[[], _T], timeout: float = LAST_WAIT) -> _T:
        """The engine frees what the graphs point at, and ends the groups that they hold."""
        try:
            self.close(timeout)
        finally:
            result = shutdown()
        return result

    def _poll(
        self, question: str, group: ProcessGroup, answer: Callable[[], Any]
    ) -> dict[int, Any]:
        """Every rank's answer, by a vote between transactions."""
        timeout = self._rescue.patience(self.settings.timeout)
        poll = CaptureSession(
            question, group=group, device=self.device, timeout=timeout, audit="off"
        )
        with poll:
            return dict(poll._scope.agree(question, answer()).payloads)

    def _keep_natives(self, boot: CaptureSession, kept: set[int]) -> set[int]:
        """Put the engine's communicators in the ledger, except those whose ids are ``kept``."""
        for whose, native in self._natives.usable():
            if id(native) not in kept:
                kept.add(id(native))
                boot.record(_Kept(whose, native))
        return kept

    def _sleeping_together(self) -> list[list[Scope]]:
        standing = self._standing().values()
        return [[self._sleepers.get(boot, boot) for boot in boots] for boots in standing]

    def _standing(self) -> dict[Ranks, list[Scope]]:
        """Boots of the same ranks change together, so that no failure leaves the ranks apart."""
        by_ranks: dict[Ranks, list[Scope]] = {}
        for boot in self._boots:
            if boot.state in (State.COMMITTED, State.SUSPENDED):
                by_ranks.setdefault(boot._scope.ranks, []).append(boot._scope)
        return by_ranks

    @shielded
    def _retire_empty_boots(self, new: Scope) -> None:
        """An engine that captures again has dropped its old graphs, but not their channels.

        Closing is collective, and one rank may have graphs where another has none.
        """
        if not (old := self._standing().get(new.ranks)):
            return
        in_use = [any(entry.info.kind == "graph" for entry in boot.live_entries()) for boot in old]
        answers = new.agree(f"the review of earlier boots ({len(old)})", in_use).payloads.values()
        empty = [boot for boot, *uses in zip(old, *answers, strict=True) if not any(uses)]
        if empty and (problems := transaction.close(*empty)):
            raise as_error(empty[0].name, problems)

    @contextlib.contextmanager
    def _entered(self, session: CaptureSession) -> Iterator[None]:
        with session:
            scope = session._scope
            scope.reports_losses = False  # an engine drops its caches on purpose
            scope.while_open.callback(self._rescue.if_failed, scope)
            yield
