"""Captures an engine's graphs one size at a time: late, or at boot without those that fail."""

import contextlib
import gc
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import attrs
import torch

from graphlife import _torch_compat
from graphlife._session import current_session
from graphlife.core.errors import GraphlifeError, UsageError
from graphlife.core.patches import Method, Patches
from graphlife.core.scope import Scope, current_scope
from graphlife.core.settings import Mode, default_mode
from graphlife.core.sizes import Policy, Sizes
from graphlife.engine.aborter import NcclAborter
from graphlife.engine.boots import Boots
from graphlife.engine.features import BY_SIZE, FeatureSet
from graphlife.engine.serving import Reason, Serving

LATE = "late capture"

_BYTES_PER_HIDDEN = 48
"""In 16 bits, a dense MLP holds 30 to 40 bytes for each element of the hidden states."""

Job = Callable[[Any, ExitStack], object]
"""Captures the size with this key. It gives the stack what makes the engine forget that size."""


class Size(NamedTuple):
    """``room`` is the memory that must be free, for its graphs and for eager steps after them."""

    label: str
    room: int


@attrs.define(eq=False)
class Owner:
    """The sizes of one graph manager. ``capture_late`` must not keep the engine alive."""

    _by_size: "BySize"
    name: str
    sizes: Sizes[Hashable]
    rooms: Mapping[Hashable, int]
    capture_late: Job | None

    def lacks(self, key: Hashable, *, is_live: bool = True) -> bool:
        """Return whether a batch of this size must run eagerly. A live one counts as a use."""
        if (missing := self.sizes.missing.get(key)) is None:
            return False
        self._by_size.serving.reason = Reason.of_missing_size(missing.failures)
        if is_live and self.sizes.count_use(key):
            self._by_size.due[self, key] = None
        return True


@attrs.define
class BySize:
    """All ranks of a tensor-parallel group must make the same calls.

    Attributes:
        policy: What is wanted, less what is not safe in this set-up.
        due: The sizes that await a late capture, oldest first.
    """

    policy: Policy
    _device: torch.device
    _features: FeatureSet
    _boots: Boots
    _aborter: NcclAborter
    serving: Serving
    due: dict[tuple[Owner, Hashable], None] = attrs.Factory(dict)
    _owners: list[Owner] = attrs.Factory(list)

    def enable(self, obstacle: str | None, late_obstacle: str | None) -> None:
        """Switch off what is not safe, and tell the boot line. Call it once the model is loaded."""
        features, policy = self._features, self.policy
        if _torch_compat.RESET_FREES_SCRATCH and default_mode() is Mode.OFF:
            obstacle = "only the audit keeps cuBLAS's scratch when a size is rolled back"
        if obstacle:
            features.switch_off(BY_SIZE, f"{obstacle}, so all sizes are captured at boot, or none")
        if BY_SIZE in features.on and policy.is_lazy and late_obstacle:
            features.off[LATE] = f"{late_obstacle}, so graphs are captured at boot"
            if not (policy := Policy(skips=policy.skips)):
                features.on.remove(BY_SIZE)
        self.policy = policy if BY_SIZE in features.on else Policy()
        if self.policy:
            ways = ["late"] * policy.is_lazy + ["skipping failures"] * policy.skips
            features.details[BY_SIZE] = ", ".join(ways)

    def leave_out(self, what: str) -> None:
        """Tell the boot line of graphs that are captured as if the policy were less."""
        if what not in (said := self._features.details[BY_SIZE]):
            self._features.details[BY_SIZE] = f"{said}, but {what}"

    def own(self, found: Mapping[Any, Size], capture_now: Job, capture_late: Job | None) -> Owner:
        """Put the current session's sizes under the policy. Unless they are late, capture them."""
        if (session := current_session()) is None:
            raise UsageError("graphs are captured by size only inside a boot. Open one first.")
        scope, labels = session._scope, {key: size.label for key, size in found.items()}
        policy = Policy(self.policy.is_lazy and capture_late is not None, self.policy.skips)
        kept = Sizes(scope, scope.path[-1], labels, policy, session._as_current, self._unblock)
        rooms = {key: size.room for key, size in found.items()}
        owner = Owner(self, scope.name, kept, rooms, capture_late)
        self._owners = [*self._live_owners(), owner]
        for key in () if policy.is_lazy else found:
            self._capture(owner, key, capture_now)
        return owner

    def before_step(self) -> None:
        """Capture the size that has waited longest. One for each step bounds that step's delay."""
        owner, key = next(iter(self.due))
        if owner.sizes.can_capture and owner.capture_late is not None:
            del self.due[owner, key]
            self._capture(owner, key, owner.capture_late)
        elif not owner.sizes.entry.is_live:  # a weight update has dropped it
            self.due = {pair: None for pair in self.due if pair[0] is not owner}

    def missing(self) -> Iterator[tuple[str, list[str], list[str]]]:
        """Yield each owner's name, the labels that await their first use, and the failed ones."""
        for owner in self._live_owners():
            missing = owner.sizes.missing.values()
            late = [size.label for size in missing if not size.failures]
            yield owner.name, late, [size.label for size in missing if size.failures]

    def _live_owners(self) -> list[Owner]:
        return [owner for owner in self._owners if owner.sizes.entry.is_live]

    def _capture(self, owner: Owner, key: Hashable, job: Job) -> None:
        def run(undo: ExitStack) -> None:
            self._require_room(owner.rooms[key])
            undo.callback(setattr, self._boots, "has_failed", True)
            with without_collections():
                job(key, undo)

        owner.sizes.capture(key, run)

    def _require_room(self, nbytes: int) -> None:
        """Ask before the capture, since a shared pool keeps whatever that adds to it."""
        if (scope := current_scope()) is not None:
            torch.empty(nbytes, dtype=torch.uint8, device=self._device)
            scope.device.reclaim()
            scope.agree("the room for the capture")

    def _unblock(self, scope: Scope) -> None:
        self._aborter.abort_if_failed(scope)
        if self._aborter.has_aborted:
            raise GraphlifeError(
                "a kernel was left waiting for the rank whose capture failed, so this rank has "
                "aborted its NCCL. Restart the engine."
            )


def activation_bytes(tokens: int, hidden_size: int) -> int:
    """Estimate the memory of a forward pass."""
    return tokens * hidden_size * _BYTES_PER_HIDDEN


class _Thread(threading.local):
    skips_collections = False


_thread = _Thread()


def _unless_skipped(original: Method, *args: Any, **kwargs: Any) -> Any:
    return 0 if _thread.skips_collections else original(*args, **kwargs)


_collector = Patches({(gc, name): _unless_skipped for name in ("collect", "freeze", "unfreeze")})


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Skip an engine's calls of the collector, which take far longer than one size's capture.

    They would also leave a serving engine's heap unfrozen.
    """
    earlier, _thread.skips_collections = _thread.skips_collections, True
    try:
        with _collector.applied():
            yield
    finally:
        _thread.skips_collections = earlier
