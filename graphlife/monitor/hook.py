"""Has every graph of a session recorded, and introduces the ranks' monitors to each other."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphlife.core import capture, sizes
from graphlife.core.graph import GraphRecord
from graphlife.core.hooks import Hook
from graphlife.core.identity import process_id
from graphlife.core.ledger import Entry
from graphlife.core.scope import Scope
from graphlife.core.settings import default_stall
from graphlife.monitor.monitor import existing, monitor
from graphlife.monitor.peers import Address, own_address
from graphlife.monitor.record import IS_LAUNCHING
from graphlife.monitor.recorder import Recorder, Track
from graphlife.monitor.steps import Steps
from graphlife.monitor.usage import CapturedCalls


class _Watched:
    """Attached to an outermost scope, unless ``GRAPHLIFE_STALL`` is off."""

    def __init__(self, stall: float) -> None:
        self.stall = stall
        self.is_held = False
        self.block: object = None  # the `capture.naming` of the latest graph, and its track
        self.track: Track | None = None


class _Piece:
    """One graph of a track. Only the first begins a launch, and only the last ends it."""

    __slots__ = ("_is_first", "_recorder", "_track")

    def __init__(self, recorder: Recorder, track: Track) -> None:
        self._recorder, self._track = recorder, track
        self._is_first, track.last_piece = track.last_piece is None, id(self)
        if not self._is_first:
            track.flags |= IS_LAUNCHING

    def before(self, *_: object) -> None:
        if self._is_first:
            self._recorder.begin(self._track)

    def after(self, *_: object) -> None:
        if self._track.last_piece == id(self):
            self._recorder.end()


class MonitorHook(Hook[Scope]):
    def while_open(self, scope: Scope) -> contextlib.AbstractContextManager[object]:
        is_new = scope.parent is None and not scope.is_attempting
        if is_new and (stall := default_stall()) is not None:
            scope.attached[_Watched] = _Watched(stall)
        return contextlib.nullcontext()

    def capture_ended(self, scope: Scope, record: GraphRecord) -> None:
        if (recorder := _recorder_of(scope)) is None:
            return
        watched: _Watched = scope.root.attached[_Watched]
        block = capture.naming_of(record.label)
        if block is None or block is not watched.block or watched.track is None:
            watched.block = block
            watched.track = recorder.track(scope.name, record.label, scope.device, scope.ranks)
        watched.track.calls.update(record.attached.pop(CapturedCalls, None))
        record.observe_launches(_Piece(recorder, watched.track))

    def offer(self, scope: Scope) -> Address | None:
        kinds = (entry.info.kind for entry in scope.live_entries())
        is_serving = any(kind in ("graph", sizes.KIND) for kind in kinds)
        recorder = _recorder_of(scope) if is_serving else None
        return own_address(recorder, process_id()) if recorder else None

    def take_offers(self, scope: Scope, offers: Mapping[int, Any]) -> None:
        if offers.get(rank := scope.store_group.rank):
            others = {peer: Address(*each) for peer, each in offers.items() if peer != rank}
            monitor().peers.add(scope.store_group, others)

    def around_release(
        self, scopes: Sequence[Scope], entries: list[Entry], undone_since: int | None
    ) -> contextlib.AbstractContextManager[Callable[[], None] | None]:
        is_closing = undone_since is None and any(scope.parent is None for scope in scopes)
        return found.closing() if is_closing and (found := existing()) else contextlib.nullcontext()

    def ended(self, scope: Scope) -> None:
        if found := existing():
            found.release(scope)


def steps_of(scope: Scope) -> Steps | None:
    recorder = _recorder_of(scope)
    return Steps(recorder, scope.name, scope.device, scope.ranks) if recorder else None


def _recorder_of(scope: Scope) -> Recorder | None:
    """Start to watch the scope's outermost session, and return None if that is switched off."""
    if (watched := scope.root.attached.find(_Watched)) is None:
        return None
    if not watched.is_held:
        watched.is_held = True
        monitor().hold(scope.root, watched.stall)
    return monitor().recorder
