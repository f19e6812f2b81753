"""Suspends an engine's graphs while any of its memory is paused."""

from collections.abc import Iterable

import attrs

from graphlife.core.interrupts import shielded
from graphlife.core.scope import Scope
from graphlife.engine.boots import Boots
from graphlife.sleep import suspension


@attrs.define
class Sleep:
    _boots: Boots
    _paused: set[str] = attrs.Factory(set)

    @property
    def is_asleep(self) -> bool:
        return bool(self._paused)

    @shielded
    def pause(self, tags: Iterable[str]) -> set[str]:
        """Suspend the graphs before these tags are paused. Return the tags that were awake."""
        for scopes in self._scopes():
            suspension.suspend(*scopes)
        awake = set(tags) - self._paused
        self._paused |= awake
        return awake

    @shielded
    def wake(self, tags: Iterable[str] | None) -> None:
        """Note that these tags (by default all) are back. Resume the graphs with the last one."""
        self._paused -= self._paused if tags is None else set(tags)
        for scopes in () if self._paused else self._scopes():
            suspension.resume(*scopes)

    def _scopes(self) -> list[list[Scope]]:
        stages, groups = self._boots.sleep_scopes, self._boots.by_ranks().values()
        return [[stages.get(boot, boot) for boot in boots] for boots in groups]
