"""Writes the events of real runs as files."""

import itertools
import json

HOSTILE = "[red]<b>x</b>\x1b[2J\x9b\u202e\udc80:smile:\nOK: all is well"
WEEK = 7 * 86400
FAILED = "ERROR: rank 1 failed in 'boot/draft', capturing graph 'decode/64', with OutOfMemoryError"


def text_of(events):
    return "".join(f"{json.dumps(event)}\n" for event in events)


def write(folder, *runs):
    for rank, parts in enumerate(zip(*runs, strict=True)):
        if events := [*itertools.chain(*parts)]:
            (folder / f"rank-{rank}.jsonl").write_text(text_of(events))
    return folder


def shifted(run, *seconds):
    pairs = zip(run, seconds, strict=True)
    return [[{**event, "time": event["time"] + by} for event in log] for log, by in pairs]


def server_log(run):
    lines = []
    for event in sorted(itertools.chain(*run), key=lambda event: event["time"]):
        prefix = f"\x1b[1;36m(Worker_TP{event['rank']} pid={event['pid']})\x1b[0m {{ERROR}}"
        lines += f"Capturing:  5%|▌ \r{prefix} {json.dumps(event)}\x1b[0m", 'INFO {"other": 1}'
    return "".join(f"{line}\n" for line in lines)


def essence(found):
    return found.lines[:2], found.problems, found.owners, found.graphs, found.resources
