"""Releases all that graphlife holds for a rank, before the engine's own shutdown."""

from collections.abc import Callable
from typing import Any

import attrs
from torch.distributed import ProcessGroup

from graphlife._watch import Watch
from graphlife.core import events, transaction
from graphlife.core.consensus.sequence import name_ranks
from graphlife.core.deadline import GRACE
from graphlife.core.errors import summarize
from graphlife.core.interrupts import shielded
from graphlife.core.processes import has_ended, this_process
from graphlife.core.release import as_error
from graphlife.core.settings import default_mode
from graphlife.engine.aborter import EXIT_TIMEOUT, NcclAborter
from graphlife.engine.boots import Boots
from graphlife.engine.dispatch import Dispatch
from graphlife.engine.serving import Serving
from graphlife.engine.votes import Votes
from graphlife.nccl import teardown


@attrs.define
class Shutdown:
    """Watches the graphs that are captured outside any boot, so as to release them too."""

    _timeout: float
    _boots: Boots
    _votes: Votes
    _dispatch: Dispatch
    _aborter: NcclAborter
    _serving: Serving
    _watch: Watch = attrs.Factory(lambda: Watch(default_mode(), reports=False))
    _peers: dict[int, tuple[str, int]] = attrs.Factory(dict)

    def exchange_pids(self, world: ProcessGroup) -> None:
        """Learn the ranks' processes, so that `close` waits for none that has died. Collective."""
        if world.size() > 1:
            self._peers = self._votes.gather("start", world, this_process)

    @shielded
    def close(self, timeout: float = EXIT_TIMEOUT) -> None:
        """Release everything. Errors are only logged, since the engine has more to close."""
        with self._serving.closing():
            self._close(min(self._timeout, timeout))

    def _close(self, timeout: float) -> None:
        ended = sorted(rank for rank, process in self._peers.items() if has_ended(*process))
        timeout = min(timeout, GRACE) if ended else timeout
        events.info("adapter.closing", ended=ended)
        self._watch.close()
        scopes = [boot._scope for boot in self._boots.sessions if boot.resources]
        for communicator in self._dispatch.communicators:
            communicator._stop()
            scopes += communicator._channels.unreleased()
        watched = self._watch._entries()
        devices = {scope.device for scope in scopes} | teardown.devices_of(watched)
        self._aborter.abort_if_hung(devices, timeout)

        # What needs no peer goes first, so that its time is not taken from the wait for peers.
        entries = [entry for scope in scopes for entry in scope.live_entries()]
        problems = transaction.release_early(watched + [e for e in entries if not e.ranks], timeout)
        if ended:  # vLLM would abort them one by one, and wait up to 5 s for each
            self._aborter.communicators.start_aborts()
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
        self._boots.sessions.clear()
        self._boots.sleep_scopes.clear()
        self._dispatch.communicators.clear()

    def close_before(self, shutdown: Callable[[], Any], timeout: float = EXIT_TIMEOUT) -> Any:
        """Close first, because ``shutdown`` frees the graphs' memory and destroys their groups."""
        try:
            self.close(timeout)
        finally:
            result = shutdown()
        return result
