"""Runs each of an engine's boots, memory profiles and recaptures as one transaction."""

import collections
import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

import attrs
import torch
from torch.distributed import ProcessGroup

from graphlife._session import CaptureSession
from graphlife.core import sizes, transaction
from graphlife.core.capture import without_number
from graphlife.core.consensus.manifest import Ranks
from graphlife.core.interrupts import shielded
from graphlife.core.release import as_error
from graphlife.core.scope import ENDED, Scope, State, current_scope
from graphlife.engine.aborter import NcclAborter
from graphlife.engine.communicators import EngineCommunicators


@attrs.define
class Boots:
    """Holds one rank's outermost sessions."""

    _device: torch.device
    _timeout: float
    _communicators: EngineCommunicators
    _aborter: NcclAborter
    sessions: list[CaptureSession] = attrs.Factory(list)
    sleep_scopes: dict[Scope, Scope] = attrs.Factory(dict)  # a boot's stage, if stages sleep apart
    has_failed: bool = False
    _owners: list[Scope] = attrs.Factory(list)  # the sessions of the engine's graph managers

    @contextlib.contextmanager
    def transaction(
        self,
        name: str,
        world: ProcessGroup,
        tp_group: ProcessGroup,
        *,
        disposable: bool = False,
        stages_sleep_apart: bool = False,
    ) -> Iterator[None]:
        """Commit on all of ``world``. Only the ranks of a ``tp_group`` capture the same graphs."""
        boot = CaptureSession(
            name, group=world, device=self._device, disposable=disposable, timeout=self._timeout
        )
        self.sessions.append(boot)
        try:
            with self._enter(boot), contextlib.ExitStack() as inner:
                self._close_empty_boots(boot._scope)
                self.sessions = [each for each in self.sessions if each.state not in ENDED]
                retained = self._retain_communicators(boot, set())
                if tp_group.size() != world.size():
                    stage = CaptureSession("stage", group=tp_group)
                    inner.enter_context(self._enter(stage))
                    if stages_sleep_apart:
                        self.sleep_scopes[boot._scope] = stage._scope
                yield
                inner.close()
                self._retain_communicators(boot, retained)  # some are made at their first use
        except BaseException:
            self.has_failed = True
            raise

    @contextlib.contextmanager
    def nested_session(self, name: str) -> Iterator[None]:
        """Open a session in the transaction, if there is one. A repeated name gets a number."""
        if (outer := current_scope()) is None:
            yield
            return
        count = sum(without_number(child.path[-1]) == name for child in outer.children)
        owner = CaptureSession(f"{name}#{count + 1}" if count else name)
        with self._enter(owner):
            if outer not in self._owners:
                self._owners = [*self._live_owners(), owner._scope]
            yield

    def wait_for_owners(self) -> None:
        """Wait for the last replays of the nested sessions, and raise if one of them broke."""
        for owner in self._live_owners():
            owner.wait_for_device()

    @shielded
    def close_owners(self) -> None:
        """Close the nested sessions. That needs only the tensor-parallel group of each.

        Their boot may span more ranks, so the next transaction closes it.
        """
        if (owners := self._live_owners()) and (problems := transaction.close(*owners)):
            raise as_error(owners[0].name, problems)

    def count_graphs(self) -> collections.Counter[str]:
        resources = (resource for boot in self.sessions for resource in boot.resources)
        return collections.Counter(each.owner for each in resources if each.kind == "graph")

    def is_in_use(self) -> bool:
        return any(_is_in_use(boot._scope) for boot in self.sessions)

    def by_ranks(self) -> dict[Ranks, list[Scope]]:
        """Group the live boots. A group changes in one vote, so no failure leaves ranks apart."""
        by_ranks: dict[Ranks, list[Scope]] = {}
        for boot in self.sessions:
            if boot.state in (State.COMMITTED, State.SUSPENDED):
                by_ranks.setdefault(boot._scope.ranks, []).append(boot._scope)
        return by_ranks

    def _live_owners(self) -> list[Scope]:
        return [owner for owner in self._owners if owner.state not in ENDED]

    def _retain_communicators(self, boot: CaptureSession, retained: set[int]) -> set[int]:
        """Keep the engine's communicators alive in ``boot``, except those with these ids."""
        for name, communicator in self._communicators.active():
            if id(communicator) not in retained:
                retained.add(id(communicator))
                drop = [communicator].clear
                boot.record(SimpleNamespace(kind="communicator", name=name, nbytes=0, release=drop))
        return retained

    @shielded
    def _close_empty_boots(self, new: Scope) -> None:
        """Close the earlier boots whose graphs the engine has dropped, to free their channels.

        The ranks vote, because closing is collective and only some of them may still have graphs.
        """
        if not (old := self.by_ranks().get(new.ranks)):
            return
        in_use = [*map(_is_in_use, old)]
        answers = new.agree(f"the review of earlier boots ({len(old)})", in_use).payloads.values()
        empty = [boot for boot, *uses in zip(old, *answers, strict=True) if not any(uses)]
        if empty and (problems := transaction.close(*empty)):
            raise as_error(empty[0].name, problems)

    @contextlib.contextmanager
    def _enter(self, session: CaptureSession) -> Iterator[None]:
        with session:
            scope = session._scope
            scope.reports_losses = False  # an engine drops its caches on purpose
            scope.while_open.callback(self._aborter.abort_if_failed, scope)
            yield


def _is_in_use(boot: Scope) -> bool:
    """Return whether it has graphs, or may yet get some."""
    return any(entry.info.kind in ("graph", sizes.KIND) for entry in boot.live_entries())
