"""A report's content. ``--json`` prints it as it stands, so the field names are a format."""

from typing import Literal

import msgspec

FORMAT_VERSION = 1

DiagnosisKind = Literal[
    "error",
    "absent",
    "unfinished",
    "mismatch",
    "store",
    "dangling",
    "diverged",
    "leak",
    "stall",
    "died",
    "crash",
]
Ending = Literal["closed", "running", "exited", "closing", "cut", "faulted"]


class Diagnosis(msgspec.Struct):
    """One problem. ``rank`` is the one to blame, if any. ``remedy`` is empty if ``text`` has it."""

    kind: DiagnosisKind
    rank: int | None
    session: str
    text: str
    remedy: str = ""
    topic: str = ""


class Wait(msgspec.Struct):
    """``ranks`` waited in a vote for ``awaited``. ``seconds`` is None if their logs end there."""

    ranks: list[int]
    awaited: list[int]
    session: str
    purpose: str
    seconds: float | None


class WarningRow(msgspec.Struct):
    ranks: list[int]
    event: str
    text: str
    topic: str = ""


class Repeat(msgspec.Struct):
    """The ranks, graphs and buffers of many problems or warnings that share a ``topic``."""

    topic: str
    ranks: list[int]
    graphs: list[str]
    buffers: int


class OwnerRow(msgspec.Struct):
    owner: str
    states: list[str] = msgspec.field(default_factory=list)
    graphs: int = 0
    resources: int = 0
    peak_bytes: int = 0
    held_bytes: int = 0
    open_seconds: float = 0.0
    capture_seconds: float = 0.0
    vote_seconds: float = 0.0


class GraphRow(msgspec.Struct, gc=False):
    owner: str
    graph: str
    nodes: int = 0
    nbytes: int = 0
    seconds: float = 0.0
    driver_nbytes: int | None = None


class ModeRow(msgspec.Struct):
    """The sums over an owner's graphs of one mode."""

    owner: str
    mode: str
    sizes: list[int]
    graphs: int
    nodes: int
    nbytes: int
    seconds: float
    driver_nbytes: int | None


class MissingRow(msgspec.Struct):
    """An owner's sizes that have no graph. ``reason`` is empty if no step has needed them."""

    owner: str
    graphs: list[str]
    reason: str


class ResourceRow(msgspec.Struct):
    kind: str
    recorded: int = 0
    recorded_bytes: int = 0
    held: int = 0
    held_bytes: int = 0


class RunRow(msgspec.Struct):
    number: int
    start: float | None
    seconds: float | None
    ranks: list[int]
    verdict: str


class RankRow(msgspec.Struct):
    rank: int
    host: str
    pid: int
    events: int
    clock_ahead: float
    position: str


class LaunchRow(msgspec.Struct):
    """The ``count``-th replay of a graph, or with no ``graph`` an eager step."""

    owner: str
    graph: str
    count: int
    time: float
    progress: str


class ServingRow(msgspec.Struct):
    """What one rank's flight record says. ``time`` is when it was last written."""

    rank: int
    ending: Ending
    time: float
    replays: int
    eager_steps: int
    last_launches: list[LaunchRow]


class UseRow(msgspec.Struct):
    """How an owner's graphs of one mode were used.

    Attributes:
        batches: How many steps had each number of real rows. ``rows`` is their sum.
        better_sizes: As many sizes as were used, which would have needed ``better_padding``.
    """

    owner: str
    mode: str
    replays: dict[str, int]
    unused: list[str]
    batches: dict[int, int]
    rows: int
    padding: int
    better_sizes: list[int] = []
    better_padding: int | None = None


class EagerRow(msgspec.Struct):
    owner: str
    reason: str
    steps: int


class Report(msgspec.Struct, kw_only=True):
    graphlife_report: int = FORMAT_VERSION
    ok: bool
    verdict: str
    problems: list[Diagnosis]
    waits: list[Wait]
    warnings: list[WarningRow]
    repeats: list[Repeat]
    skipped: list[str]
    notes: list[str]
    run: int
    runs: list[RunRow]
    ranks: list[RankRow]
    owners: list[OwnerRow]
    modes: list[ModeRow]
    graphs: list[GraphRow]
    missing: list[MissingRow]
    resources: list[ResourceRow]
    serving: list[ServingRow] = []
    uses: list[UseRow] = []
    eager: list[EagerRow] = []
    replicas: list["Report"] = []
