"""Says which graphs were used, and which capture sizes would have needed less padding."""

import collections
import heapq
from collections.abc import Iterator, Mapping

from graphlife.monitor.record import Batches
from graphlife.report import labels, totals
from graphlife.report.model import EagerRow, UseRow
from graphlife.report.process import Process


def uses(processes: list[Process]) -> list[UseRow]:
    """Return a row for each owner and mode, from the rank that has replayed it most."""
    rows: dict[tuple[str, str], UseRow] = {}
    for row in (row for process in processes for row in _uses(process)):
        known = rows.setdefault((row.owner, row.mode), row)
        if sum(row.replays.values()) > sum(known.replays.values()):
            rows[row.owner, row.mode] = row
    for row in rows.values():
        sizes, padding = best_sizes(row.batches, len(labels.sizes_of(row.replays)))
        if sizes and padding < row.padding:
            row.better_sizes, row.better_padding = sizes, padding
    return sorted(rows.values(), key=lambda row: -sum(row.replays.values()))


def eager(processes: list[Process]) -> list[EagerRow]:
    steps: collections.Counter[tuple[str, str]] = collections.Counter()
    for flight in filter(None, (process.flight for process in processes)):
        for owner, reasons in flight.usage.eager.items():
            for reason, count in reasons.items():
                steps[owner, reason] = max(steps[owner, reason], count)
    return [EagerRow(*key, count) for key, count in steps.most_common()]


def best_sizes(batches: Mapping[int, int], count: int) -> tuple[list[int], int]:
    """Choose ``count`` sizes for these batches, and return them with the rows that they pad.

    It starts with every size, and drops the one whose batches lose least by moving up.
    """
    sizes: list[int] = sorted(batches) if count else []
    steps: list[int] = [batches[size] for size in sizes]
    above, below = [*range(1, len(sizes) + 1)], [*range(-1, len(sizes) - 1)]
    kept, padding = set(range(len(sizes))), 0

    def cost(n: int) -> int:
        gap: int = sizes[above[n]] - sizes[n]
        return steps[n] * gap

    heap = sorted((cost(n), n) for n in range(len(sizes) - 1))
    while len(kept) > count:
        known, n = heapq.heappop(heap)
        if known < cost(n):  # a cost only grows
            heapq.heappush(heap, (cost(n), n))
            continue
        kept.remove(n)
        padding += known
        steps[above[n]] += steps[n]
        below[above[n]] = below[n]
        if below[n] >= 0:
            above[below[n]] = above[n]
    return [sizes[n] for n in sorted(kept)], padding


def _uses(process: Process) -> Iterator[UseRow]:
    if (flight := process.flight) is None:
        return
    replays: dict[tuple[str, str], dict[str, int]] = collections.defaultdict(dict)
    for (owner, label), count in flight.replays().items():
        replays[owner, labels.parse(label).mode][label] = count
    committed = (span for span in process.graphs() if process.has_committed(span.session))
    for (owner, mode), spans in totals.by_mode(committed).items():
        used = {labels.whole(label) for label in replays[owner, mode]}
        captured = dict.fromkeys(labels.whole(span.name) for span in spans)
        unused = [] if flight.usage.is_partial else [each for each in captured if each not in used]
        batches = flight.usage.batches.get(owner, {}).get(mode, Batches())
        yield UseRow(
            owner, mode, replays[owner, mode], unused, batches.sizes, batches.rows, batches.padding
        )
