"""Tests a transport by using it, since some drivers claim peer access and then lose writes."""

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
    """Return what is wrong with ``transport``, if anything: collective, and equal on every rank.

    If this raises, ``scope`` cannot commit, and its rollback releases what the probe still holds.
    """
    buffer = SymmetricBuffer(scope, store_group, transport, HEADER_BYTES)
    info = ResourceInfo("channel", f"{name}/probe", buffer.nbytes, scope.name)
    entry = Entry(info, buffer.release_steps(), ranks=buffer.ranks)
    scope.add(entry)
    try:
        if not scope.device.is_capturing():
            scope.wait_for_device()  # freeing would wait for it too, with no timeout
        failure = _write_and_read(buffer, kernels, purpose := f"the test of {transport} memory")
        deadline = Deadline(scope.timeout)
        while entry.steps:
            if entry.steps[0].phase is Phase.AGREE:  # only a vote tells all ranks who is late
                scope.agree(f"the end of {purpose}", ranks=buffer.ranks)
            entry.steps[0].run(deadline)
            del entry.steps[0]
    except BaseException as error:
        scope.mark_failed(error)
        raise
    entry.close()
    return failure


def _write_and_read(buffer: SymmetricBuffer, kernels: Kernels, purpose: str) -> str | None:
    me = buffer.group[buffer.index]

    def attempt(action: str, job: Callable[[], str | None]) -> str | None:
        try:
            return job()
        except DeadlineExceeded:
            raise  # the device is hung, and no other transport would help
        except (RuntimeError, OSError) as error:
            return f"rank {me} cannot {action} it ({summarize(error)})"

    def first_failure(failure: str | None, step: str) -> str | None:
        failures = buffer.scope.agree(f"{step} in {purpose}", failure, ranks=buffer.ranks).payloads
        return next(iter(failures.values()), None)

    def write() -> None:
        for index, handle in handles.items():
            buffer.attach(index, handle)
        if len(handles) == len(buffer.group) - 1:
            kernels.write_probe(buffer)

    def read() -> str | None:
        lost = [buffer.group[index] for index in kernels.read_probe(buffer)]
        return f"writes between rank {me} and rank {lost[0]} are lost" if lost else None

    failure = attempt("allocate", buffer.export)
    handles = buffer.exchange_handles(purpose)
    failure = first_failure(failure or attempt("map", write), "the writes")
    return failure or first_failure(attempt("read", read), "the reads")
