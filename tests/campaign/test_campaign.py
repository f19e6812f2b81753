"""A seeded share of the fault campaign, and proof that its verdicts can fail."""

import copy

import pytest

from graphlife.testing import STEPS
from tests.campaign import verdict
from tests.campaign.run import conduct, sample
from tests.campaign.trial import Fault, attempt, every_fault

ALONE_ON_CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.alone])


@pytest.mark.parametrize("target", ["cpu", ALONE_ON_CUDA])
def test_a_share_of_all_faults(target):
    faults = sample(every_fault(target), 60, seed=0)
    unreached = set() if target == "cuda" else {"release.registrations"}
    assert {fault.step for fault in faults} == set(STEPS) - unreached
    results = conduct(faults, target, jobs=6 if target == "cuda" else 4)
    assert [result for result in results if result.violations] == []


def test_the_verdict_notices_each_kind_of_violation(tmp_path):
    fault = Fault("commit", "release.imports", 0, 2, "sigkill")
    real = attempt(fault, "cpu", tmp_path)
    assert verdict.violations(fault, "cpu", real) == []

    def found(name, spoil):
        logs = copy.deepcopy(real)
        spoil(logs[1], verdict.named(logs[1], name))
        return " ".join(verdict.violations(fault, "cpu", logs))

    def free_early(log, exports):
        log.append({**exports[-1], "event": "region.freed", "time": log[-1]["time"]})

    assert "is split" in found("vote.decided", lambda _, votes: votes[-1].update(agreed=False))
    assert "lacks" in found("session.resumed", lambda log, events: log.remove(events[0]))
    assert "a wait took" in found("campaign.waiting", lambda _, events: events[0].update(time=9e9))
    assert "while a peer mapped" in found("region.exported", free_early)
    assert "came twice" in found("region.unmapped", lambda log, events: log.append(events[-1]))
    assert "released" in found("resource.released", lambda log, events: log.append(events[0]))
    assert "reset a graph twice" in found("graph.reset", lambda log, events: log.append(events[0]))
    assert "its answer" in found("campaign.returned", lambda _, events: events[0].update(time=9e9))
    assert "blames 0" in found("campaign.raised", lambda _, events: events[0].update(culprit=0))
    assert "blames None" in found("campaign.raised", lambda _, events: events[0].update(text="?"))
    assert "still has" in found("resource.kept", lambda log, events: [*map(log.remove, events)])


@pytest.mark.parametrize(
    ("step", "trace"), [("vote", "campaign.raised"), ("ballot.read", "store.retried")]
)
def test_the_verdict_notices_a_swallowed_error(step, trace, tmp_path):
    fault = Fault("commit", step, 0, 1, "exception")
    logs = attempt(fault, "cpu", tmp_path)
    assert verdict.violations(fault, "cpu", logs) == []
    logs[1].remove(*verdict.named(logs[1], trace))
    assert verdict.violations(fault, "cpu", logs) == ["rank 1 swallowed its error"]
