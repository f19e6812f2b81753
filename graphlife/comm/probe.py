"""Finds out whether a transport works, by using it. Drivers claim peer access that loses writes."""

from collections.abc import Callable

from graphlife.comm.backend import Kernels
from graphlife.comm.channel import HEADER_BYTES
from graphlife.comm.symmetric_buffer import SymmetricBuffer
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.deadline import Deadline
from graphlife.core.errors import DeadlineExceeded, summarize
from graphlife.core.ledger import Entry, Phase, ResourceInfo
from graphlife.core.scope import Scope


def probe(
    scope: Scope, store_group: StoreGroup, name: str, transport: str, kernels: Kernels
) -> str | None:
    """Collective. What is wrong with ``transport``, in the same words on every rank.

    If this raises, ``owner`` cannot commit, and its rollback releases what the probe still holds.
    """
    mesh = SymmetricBuffer(scope, store_group, transport, HEADER_BYTES)
    info = ResourceInfo("channel", f"{name}/probe", mesh.nbytes, scope.name)
    entry = Entry(info, mesh.release_steps(), ranks=mesh.ranks)
    scope.add(entry)
    try:
        if not scope.device.is_capturing():
            scope.wait_for_device()  # freeing would wait for it too, with no deadline
        trouble = _try_out(mesh, kernels, purpose := f"the test of {transport} memory")
        deadline = Deadline(scope.timeout)
        while entry.steps:
            if entry.steps[0].phase is Phase.AGREE:  # only a vote tells all ranks who is late
                scope.agree(f"the end of {purpose}", ranks=mesh.ranks)
            entry.steps[0].run(deadline)
            del entry.steps[0]
    except BaseException as error:
        scope.mark_failed(error)
        raise
    entry.close()
    return trouble


def _try_out(mesh: SymmetricBuffer, kernels: Kernels, purpose: str) -> str | None:
    me = mesh.group[mesh.index]

    def attempt(action: str, job: Callable[[], str | None]) -> str | None:
        try:
            return job()
        except DeadlineExceeded:
            raise  # the device is stuck, and no other transport would help
        except (RuntimeError, OSError) as error:
            return f"rank {me} cannot {action} it ({summarize(error)})"

    def first_of_all(trouble: str | None, step: str) -> str | None:
        troubles = mesh.scope.agree(f"{step} in {purpose}", trouble, ranks=mesh.ranks).payloads
        return next(iter(troubles.values()), None)

    def write() -> None:
        for index, handle in handles.items():
            mesh.attach(index, handle)
        if len(handles) == len(mesh.group) - 1:
            kernels.write_probe(mesh)

    def read() -> str | None:
        lost = [mesh.group[index] for index in kernels.read_probe(mesh)]
        return f"writes between rank {me} and rank {lost[0]} are lost" if lost else None

    trouble = attempt("allocate", mesh.export)
    handles = mesh.trade(purpose)
    trouble = first_of_all(trouble or attempt("map", write), "the writes")
    return trouble or first_of_all(attempt("read", read), "the reads")
