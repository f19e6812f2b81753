"""What `CaptureSession.verify` reports."""

from typing import Literal

import attrs

FindingKind = Literal["freed", "moved", "orphaned", "leaked", "lost", "broken"]


@attrs.frozen
class Finding:
    """Something wrong with the memory of a graph.

    Attributes:
        kernel: What points at the buffer. ``None`` for memory that is leaked or lost.
        is_proven: False where the matching word might be padding or a number.
        is_stale: Whether the graph refuses to replay because of this memory.
    """

    kind: FindingKind
    owner: str
    graph: str
    kernel: str | None
    buffer: str
    nbytes: int
    is_proven: bool
    message: str
    is_stale: bool = False
