"""Parses the warnings and errors that graphlife prints, for runs that logged no events."""

import re

from graphlife.report.schema import NEWEST_FORMAT, Event

_LINE = re.compile(
    r"graphlife(?: (?P<level>warning|error) (?P<event>[a-z_.]+)|\.core\.errors\.CaptureAborted)"
    r": \[rank (?P<rank>\d{1,9})\] (?P<message>.*)"
)
_FAILED = re.compile(r"'(.*?)' failed with (.*)")
_BROKEN = re.compile(r"channel '(.*?)' of '(.*?)' is broken: rank (\d{1,9}) (\w+)")
_POINTER = re.compile(
    r"graph '(.*?)' of '(.*?)' (?:points|seems to point) at (.*?), which "
    r"(?:has been (freed|resized)|the program has (dropped|replaced))"
)
_KINDS = {"freed": "freed", "resized": "moved", "dropped": "orphaned", "replaced": "orphaned"}
_CAUSES = {"left": "peer_left", "sent": "other_size", "called": "mismatch"}
_ABORTED = re.compile(r"'(.*?)' is rolled back: ((?:(?:on )?rank (\d{1,9})\b(?! is at|, rank))?.*)")


def parse(line: str, number: int) -> Event | None:
    """Return the line as an event, or None. It has no time, so its number stands in for that."""
    if not (found := _LINE.search(line)):
        return None
    event = Event(NEWEST_FORMAT, found["event"] or "session.aborted", number, int(found["rank"]))
    event.level, event.message = found["level"] or "info", found["message"]
    event.process, event.serial = f"console of rank {event.rank}", number
    if event.event == "session.failed" and (failed := _FAILED.match(event.message)):
        event.session, event.error = failed.groups()
    elif event.event == "session.aborted":
        if not (aborted := _ABORTED.match(event.message)):
            return None
        event.session, event.error = aborted[1], aborted[2]
        event.culprit = int(aborted[3]) if aborted[3] else None
        event.differs = "the first difference" in event.error
    elif event.event == "channel.broken" and (broken := _BROKEN.match(event.message)):
        event.name, event.session, event.peer = broken[1], broken[2], int(broken[3])
        event.cause = _CAUSES.get(broken[4], "timeout")
    elif event.event == "audit.finding" and "did not come back" in event.message:
        event.kind = "leaked"
    elif event.event == "audit.finding" and (pointer := _POINTER.match(event.message)):
        event.graph, event.session, event.buffer = pointer.group(1, 2, 3)
        event.kind = _KINDS[pointer[4] or pointer[5]]
    return event
