"""Agreement among many ranks, and between hosts."""

import json
import shutil
import sys

import pytest

from tests.support import ROOT, store_load
from tests.support.helpers import command


def test_a_vote_asks_no_more_of_the_store_among_many_ranks():
    few, many = store_load.measure(2, 20), store_load.measure(64, 20)
    assert many.mean <= few.mean and many.most <= 10
    assert many.most_keys <= 6 and few.keys_left == many.keys_left == 0


def test_ranks_on_two_hosts_commit_together_and_use_the_fallback():
    apart = ["unshare", "--user", "--map-root-user", "--net"]
    if not all(map(shutil.which, ("ip", "unshare"))):
        pytest.skip("needs iproute2 and util-linux")
    if (refusal := command(*apart, "true", status=None, timeout=60)).returncode:
        pytest.skip(f"needs user namespaces: {refusal.stderr}")
    done = command(*apart, sys.executable, ROOT / "tests/support/two_hosts.py", timeout=300)
    first, second = json.loads(done.stdout)

    assert not set(first["namespaces"]) & set(second["namespaces"])
    for host in (first, second):
        assert (host["state"], host["sums"]) == ("committed", [3])
        assert host["route"][0] == "fallback" and "different hosts" in host["route"][1]
        assert "channel" not in host["kinds"]
    assert (first["failure"], second["failure"]) == ("CaptureAborted", "KeyError")
