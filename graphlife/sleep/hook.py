"""The session hook for sleep. `graphlife.sleep.suspension` has ``suspend()`` and ``resume()``."""

import contextlib
import sys
from collections.abc import Iterator

from graphlife.core.findings import Finding
from graphlife.core.graph import GraphRecord
from graphlife.core.hooks import Hook
from graphlife.core.scope import Scope


class SleepHook(Hook[Scope]):
    """Guards graphs against a pause without ``suspend()``, and reports lost buffer contents.

    It imports late, since the CPU needs none of NVIDIA's packages.
    """

    @contextlib.contextmanager
    def around_capture(self, scope: Scope, record: GraphRecord) -> Iterator[None]:
        yield
        saver = getattr(sys.modules.get("torch_memory_saver"), "TorchMemorySaver", None)
        if saver and record.is_live and scope.is_cuda and not scope.is_watch:
            from graphlife.sleep import saver_guard

            record.on_end.append(saver_guard.patches_of(saver).apply())

    def verify(self, scope: Scope) -> list[Finding]:
        if not (on_gpus := [inner for inner in scope.tree() if inner.is_cuda]):
            return []
        from graphlife.sleep.backup import losses

        return [loss for inner in on_gpus for loss in losses(inner)]
