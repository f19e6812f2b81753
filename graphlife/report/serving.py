"""Says from the flight records how each rank has ended, and whether one had stalled or died."""

import time
from collections.abc import Iterator

from graphlife.monitor.diagnosis import Cause, Life, Position, diagnose
from graphlife.monitor.record import Launch, Stage
from graphlife.report import fmt
from graphlife.report.flights import Flight
from graphlife.report.model import Diagnosis, DiagnosisKind, Ending, LaunchRow, ServingRow
from graphlife.report.process import Process
from graphlife.report.runs import Run

_FRESH = 5.0
"""Seconds within which a monitor that runs has written its record."""
_LONG_WAIT = 10.0
"""Seconds of waiting at a record's end that count as a stall, whatever ``GRAPHLIFE_STALL`` was."""
_LAST_LAUNCHES = 5

_SENTENCES: dict[Ending, str] = {
    "closed": "{} closed all sessions.",
    "running": "On {}, the record is under 5 s old, so the process probably still runs.",
    "exited": "On {}, Python ended before the sessions were closed.",
    "closing": "On {}, the record ends during the shutdown.",
    "cut": (
        "On {}, the record ends with no shutdown. That is so after a kill, as by vLLM's default "
        "stop, after a crash of the process, and in a copy that was made while it ran."
    ),
    "faulted": "{} had a device fault.",
}


def kind_of(cause: str) -> DiagnosisKind:
    return "died" if cause == Cause.DEAD else "stall"


def rows(run: Run) -> list[ServingRow]:
    dead = {process.dead_peer for process in run.processes}
    return [
        ServingRow(
            process.rank,
            ending(flight, has_died=process.rank in dead),
            flight.status.time - process.skew,
            sum(flight.replays().values()),
            sum(sum(each.values()) for each in flight.usage.eager.values()),
            [_launch_row(each, process) for each in _last(flight)],
        )
        for process, flight in _flights(run)
    ]


def served(run: Run) -> set[int]:
    """Return the ranks that have recorded a launch."""
    return {process.rank for process, flight in _flights(run) if flight.launches}


def ending(flight: Flight, *, has_died: bool = False) -> Ending:
    status = flight.status
    if status.is_faulted:
        return "faulted"
    if status.stage is Stage.CLOSED:
        return "closed"
    if status.stage is Stage.EXITED:
        return "exited"
    if abs(time.time() - status.time) < _FRESH and not has_died:
        return "running"
    return "closing" if status.stage is Stage.CLOSING else "cut"


def evidence(run: Run) -> str:
    """Return the sentences that follow "nothing is wrong", or none if there is no record."""
    if not (found := rows(run)):
        return ""
    text = f" {fmt.counted(max(row.replays for row in found), 'replay')} recorded."
    for kind, sentence in _SENTENCES.items():
        if ranks := [row.rank for row in found if row.ending == kind]:
            filled = sentence.format(fmt.ranks(ranks))
            text += f" {filled[0].upper()}{filled[1:]}"
    if unseen := [rank for rank, p in run.ranks.items() if p.flight is None and p.graphs()]:
        verb = "have" if unseen[1:] else "has"
        text += f" {fmt.ranks(unseen).capitalize()} {verb} no readable flight record."
    return text


def problems(run: Run) -> Iterator[Diagnosis]:
    """Diagnose what the monitors had no time to log, or could not see from their hosts."""
    flights = [*_flights(run)]
    if not flights or any(process.has_alarm for process in run.processes):
        return
    times = {process.rank: flight.status.time - process.skew for process, flight in flights}
    waited, first = max((_waited(flight), -process.rank) for process, flight in flights)
    is_over = all(ending(flight) != "running" for _, flight in flights)

    def life(process: Process, flight: Flight) -> Life:
        if max(times.values()) - times[process.rank] < _FRESH:
            return Life.ALIVE
        lives = {Stage.SERVING: Life.SILENT, Stage.EXITED: Life.EXITED}
        return lives.get(flight.status.stage, Life.ALIVE)

    positions = [Position(p.rank, life(p, flight), flight.launches) for p, flight in flights]
    if waited >= _LONG_WAIT and any(each.waits_in for each in positions):
        lead = f"after a wait of {fmt.duration(waited)}, "
    elif is_over and any(each.life is Life.SILENT for each in positions):
        lead = "unless some records were copied earlier than others, "
        positions = [
            each._replace(life=Life.DEAD if each.life is Life.SILENT else Life.ALIVE)
            for each in positions
        ]
    else:
        return
    found = diagnose(positions, run.ranks[-first].session_ranks)
    session = found.launch.owner if found.launch else ""
    yield Diagnosis(kind_of(found.cause), found.culprit, session, lead + found.text, found.remedy)


def _waited(flight: Flight) -> float:
    """Count the time in an eager step too, which the monitor does not."""
    ages = (flight.status.time - each.time for each in flight.launches[-1:] if each.is_launching)
    return max([flight.status.waited, *ages])


def _flights(run: Run) -> Iterator[tuple[Process, Flight]]:
    return ((p, p.flight) for _, p in sorted(run.ranks.items()) if p.flight is not None)


def _last(flight: Flight) -> list[Launch]:
    """Return the launches up to the one that the device had not finished, or else the latest."""
    launches = flight.launches
    end = next((n for n, each in enumerate(launches, 1) if each.is_unfinished), len(launches))
    return launches[max(0, end - _LAST_LAUNCHES) : end]


def _launch_row(launch: Launch, process: Process) -> LaunchRow:
    progress = launch.progress.name.lower()
    return LaunchRow(launch.owner, launch.label, launch.nth, launch.time - process.skew, progress)
