"""Reads from the logs of one trial whether the guarantees held."""

import collections
import itertools
import re
from pathlib import Path

from graphlife.core.consensus.store_group import STORE_TIMEOUT
from graphlife.core.deadline import GRACE
from tests.campaign.trial import TIMEOUTS

SLACK = 1.5
"""Less than any timeout here, so a wait that runs twice is noticed."""

DECISIONS = ("session.committed", "session.suspended", "session.resumed", "size.captured")


def violations(fault, device, logs):
    if not named(logs[fault.rank], "campaign.struck"):
        return ["the fault was never reached"]
    return [
        *_splits(fault, logs),
        *_overruns(fault, device, logs),
        *([] if fault.may_mislead else misnamings(fault, logs)),
        *_swallowed(fault, logs),
        *_bad_frees(logs),
        *_leftovers(fault, device, logs),
    ]


def named(log, name):
    return [event for event in log if event["event"] == name]


def in_doubt(logs):
    """Ranks that lost the store in a vote which another rank saw pass."""
    passed = {e["ballot"] for log in logs for e in named(log, "vote.decided") if e["agreed"]}
    unknown = [{event["ballot"] for event in named(log, "vote.unknown")} for log in logs]
    return {rank for rank, ballots in enumerate(unknown) if ballots & passed}


def misnamings(fault, logs):
    return [
        f"rank {rank} blames {error['culprit']}: {error['text']}"
        for rank, log in enumerate(logs)
        for error in named(log, "campaign.raised")
        if not _is_fair(fault, rank, error)
    ]


def longest_wait(fault, logs):
    """A wait ends in an event. The fault's own delay, and the trial's, do not count."""
    waits = [0]
    for rank, log in enumerate(logs):
        if rank != fault.rank or fault.kind in ("exception", "sigterm"):
            times = [event["time"] for event in log]
            end = [event["event"] for event in log].index("campaign.waiting")
            waits += (b - a for a, b in itertools.pairwise(times[: end + 1]))
    return max(waits)


def longest_call(fault, logs):
    """From the fault to the end of a scenario, which a loop that logs cannot hide from."""
    began = [named(logs[fault.rank], "campaign.struck")[0]["time"]] * len(logs)
    if over := named(logs[fault.rank], "campaign.over"):
        began[fault.rank] = over[0]["time"]
    ends = named(itertools.chain(*logs), "campaign.returned")
    return max(end["time"] - began[end["rank"]] for end in ends)


def _splits(fault, logs):
    outcomes = collections.defaultdict(set)
    for event in itertools.chain(*(named(log, "vote.decided") for log in logs)):
        outcomes[event["ballot"]].add(event["agreed"])
    yield from (f"{ballot} is split" for ballot, seen in outcomes.items() if len(seen) > 1)

    if len({tuple(e["sizes"]) for e in named(itertools.chain(*logs), "campaign.sizes")}) > 1:
        yield "the ranks have kept different sizes"

    doubters = in_doubt(logs)
    if doubters and not fault.stops_store:
        yield f"ranks {doubters} missed a decision, although the store's host was not struck down"
    taken = [
        {((e["event"], e.get("graph")), e["session"]) for e in log if e["event"] in DECISIONS}
        for log in logs
    ]
    votes = named(itertools.chain(*logs), "vote.cast")
    for rank, log in enumerate(logs):
        its = {vote["session"] for vote in votes if rank in vote["ranks"]}
        missed = {(how, name) for how, name in set().union(*taken) - taken[rank] if name in its}
        if missed and named(log, "campaign.finished") and rank not in doubters:
            yield f"rank {rank} lacks {missed}"


def _overruns(fault, device, logs):
    is_silent = fault.kind in ("freeze", "thaw")
    limit = TIMEOUTS[device] + SLACK + (STORE_TIMEOUT + GRACE if is_silent else 0)
    if (longest := longest_wait(fault, logs)) > limit:
        yield f"a wait took {longest:.1f} s"
    if (longest := longest_call(fault, logs)) > 2 * limit:
        yield f"a rank got its answer {longest:.1f} s after the fault"


def _is_fair(fault, rank, error):
    """Besides the fault, there is rank 1's own error in the scenario of a rollback."""
    text, culprit = error["text"], error["culprit"]
    if error["type"] == "Planned" or (fault.scenario, culprit) == ("rollback", 1):
        return True
    if fault.kind == "delay":
        return False
    is_in_its_vote = fault.step in ("ballot.count", "ballot.tally")  # so no vote is missing
    if culprit is not None:
        cause = f"(rank {fault.rank}|a peer)" if is_in_its_vote else f"rank {fault.rank}"
        held_up = f"rank {culprit} failed with GraphlifeError.*{cause} may still map it"
        return culprit == fault.rank or re.search(held_up, text)
    return (
        rank == fault.rank
        or re.search(rf"(?<!\[)rank {fault.rank}", text)
        or (fault.rank == 0 and (fault.stops_store or fault.is_fatal) and "store" in text)
        or (is_in_its_vote and re.search("a rank did not finish|a peer may still map", text))
    )


def _swallowed(fault, logs):
    if fault.kind in ("exception", "sigterm"):
        texts = [error["text"] for error in named(logs[fault.rank], "campaign.raised")]
        if (
            fault.kind == "exception"
        ):  # a skip is as loud, and may blame another rank that failed too
            texts += [event["error"] for event in named(logs[fault.rank], "size.failed")]
        if fault.is_retried:
            texts += [event.get("error", "") for event in logs[fault.rank]]
        if not any(("SystemExit" if fault.is_fatal else str(fault)) in text for text in texts):
            yield f"rank {fault.rank} swallowed its error"


def _bad_frees(logs):
    exported, mapped = set(), set()
    for event in sorted(itertools.chain(*logs), key=lambda event: event["time"]):
        handle = event.get("handle")
        match event["event"]:
            case "region.exported":
                exported.add(handle)
            case "region.mapped":
                mapped.add((handle, event["rank"]))
            case "region.unmapped" if (handle, event["rank"]) in mapped:
                mapped.remove((handle, event["rank"]))
            case "region.freed" if handle in exported and all(h != handle for h, _ in mapped):
                exported.remove(handle)
            case "region.unmapped" | "region.freed":
                yield f"{event} came twice, or while a peer mapped the region"
    for log in logs:
        serials = [event["serial"] for event in named(log, "resource.released")]
        undone = [count for end in named(log, "campaign.finished") for count in end["undone"]]
        if len(serials) != len(set(serials)) or set(undone) - {1}:
            yield f"rank {log[0]['rank']} released {serials}, and undid {undone} times"
        if len(resets := named(log, "graph.reset")) != len({event["name"] for event in resets}):
            yield f"rank {log[0]['rank']} reset a graph twice"


def _leftovers(fault, device, logs):
    for event in itertools.chain(*logs):
        yield from (f"{path} is left" for path in event.get("files", ()) if Path(path).exists())
    for rank, log in enumerate(logs):
        for end in named(log, "campaign.finished"):
            kept = {event["serial"] for event in named(log, "resource.kept")}
            may_keep = fault.is_fatal or fault.stops_store
            for entry in end["live"]:
                if not (may_keep and entry["kind"] == "channel" and entry["serial"] in kept):
                    yield f"rank {rank} still has {entry}"
            count = collections.Counter(event["event"] for event in log)
            exports = count["region.exported"] - count["region.freed"]
            if count["region.mapped"] != count["region.unmapped"] or exports > len(end["live"]):
                yield f"rank {rank} has regions that the ledger does not list as kept"
            if device == "cpu" and end["mappings"] != exports:
                yield f"rank {rank} has {end['mappings']} mappings for {exports} kept regions"
