"""The session hooks that track which groups each graph uses, and which pools are registered."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch.distributed import ProcessGroup

from graphlife import _torch_compat
from graphlife.core.graph import GraphRecord
from graphlife.core.hooks import Hook
from graphlife.core.scope import Scope
from graphlife.devices.cpu.graph import CpuGraph
from graphlife.nccl import calls, collectives, groups, registrations, teardown, variables
from graphlife.nccl.variables import GRAPH_REGISTER, LOCAL_REGISTER


class RegistrationHook(Hook[Scope]):
    """Puts the pools that are registered with ``register_mem_pool`` in the ledger."""

    def while_open(self, scope: Scope) -> contextlib.AbstractContextManager[object]:
        return registrations.intercepting() if scope.is_cuda else contextlib.nullcontext()


class NcclGroupsHook(Hook[Scope]):
    """Records the groups and registrations that each graph uses, so that it is released first.

    It also notes the graph's ``torch.distributed`` calls, for the ranks to compare. In the warm-up
    of an attempt, it has them vote before each such call.
    """

    def while_open(self, scope: Scope) -> contextlib.AbstractContextManager[object]:
        has_votes = scope.is_attempting and len(scope.ranks) > 1
        return collectives.intercepting() if has_votes else contextlib.nullcontext()

    @contextlib.contextmanager
    def around_capture(self, scope: Scope, record: GraphRecord) -> Iterator[None]:
        backends, note = {}, functools.partial(calls.note, scope, record)
        if isinstance(record.backend, CpuGraph):

            def note_operator(name: str, group: ProcessGroup, arguments: dict[str, Any]) -> None:
                if operation := _torch_compat.COLLECTIVE_OPERATORS.get(name):
                    note(group, calls.from_operator(operation, arguments))

            record.backend.on_collective = note_operator
            yield
            used = list(dict.fromkeys(record.backend.groups))
        else:
            backends = groups.nccl_backends()
            with collectives.tracking(scope, backends, note) as used:
                yield
            used = [group for group in used if group.size() > 1]  # one rank's NCCL only copies
        arguments = record.backend.nccl_arguments()
        may_have_kernels = len(scope.ranks) > 1 if arguments is None else bool(arguments)
        if not used and not may_have_kernels:
            return
        variable_names = [GRAPH_REGISTER]
        if any(groups.is_nccl2(backends.get(group)) for group in used):
            variable_names.append(LOCAL_REGISTER)
        if backends or may_have_kernels:
            for name in variable_names:
                variables.mark_cached(name)
        if record.entry is not None:  # else the capture failed
            use = groups.record_use(scope, record, used, variable_names, arguments)
            teardown.release_before_destroy(record.entry, used)
            for registration in registrations.live():
                registration.track_use(record, use)
