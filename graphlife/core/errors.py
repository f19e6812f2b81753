"""The exceptions that graphlife raises."""

from graphlife.core.identity import global_rank

_SUMMARY_LIMIT = 2000


class GraphlifeError(RuntimeError):
    """Base of every graphlife error. Its text starts with the rank that raised it."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self._raised_on = global_rank()

    def __str__(self) -> str:
        return f"[rank {self._raised_on}] {self.args[0]}"


class UsageError(GraphlifeError):
    """The call was refused, and changed nothing."""


class StaleGraph(GraphlifeError):
    """The graph is suspended or has ended, or it points at memory that is gone."""


class CaptureAborted(GraphlifeError):
    """The ranks decided not to commit, suspend or resume.

    Attributes:
        rank: The global rank that failed, or ``None`` where no single rank can be named.
        error_type: The name of that rank's exception class, or ``None`` if no rank raised one.
    """

    def __init__(
        self, message: str, rank: int | None = None, error_type: str | None = None
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.error_type = error_type
        self._reason = message  # what an enclosing CaptureSession passes on to its own peers


class ChannelBroken(GraphlifeError):
    """A collective gave up on a peer. The channel takes no more work.

    Attributes:
        rank: The global rank that it waited for, or ``None`` if that is not known.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self._timed_out = False  # that rank timed out, as opposed to having left


class DeadlineExceeded(GraphlifeError):
    """A wait timed out."""


class DeviceLost(GraphlifeError):
    """The device has had a fatal error, and runs nothing more for this process."""


class HandleGone(GraphlifeError):
    """A transport could not map a peer's handle, because its memory no longer exists."""


def checked_name(name: str, what: str) -> str:
    if not isinstance(name, str) or not name:
        raise UsageError(f"{what} is {name!r}. Pass a string that is not empty.")
    return name


def summarize(error: BaseException) -> str:
    """Return the error's type and text, short enough to send to every rank."""
    text = str(error.args[0] if isinstance(error, GraphlifeError) else error).strip()
    return f"{type(error).__name__}: {text[:_SUMMARY_LIMIT]}" if text else type(error).__name__
