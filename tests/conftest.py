"""Tests that take ``device`` or ``run`` have one body for the CPU and for CUDA."""

import logging

import pytest
import torch
import torch.distributed as dist

from graphlife import testing


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.device_count():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("alone") and hasattr(item.config, "workerinput"):
        pytest.skip("measures the whole GPU: run it with `-m alone -n 0`")


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    if metafunc.definition.get_closest_marker("cuda"):
        devices = ["cuda"]
    elif metafunc.definition.get_closest_marker("cpu"):
        devices = ["cpu"]
    else:
        devices = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
    metafunc.parametrize("device", devices)


@pytest.fixture(params=["own", "foreign"])
def style(request, device):
    """Who drives a capture: ``CaptureSession.capture``, or ``torch.cuda.graph``."""
    if (device, request.param) == ("cpu", "foreign"):
        pytest.skip("only CUDA has foreign graphs")
    return request.param


@pytest.fixture
def run(device):
    """``@run(n)`` runs the function below it on ``n`` ranks at once, and yields their results."""

    def on_ranks(world_size=1, *, leaks=False, **options):
        def start(body):
            failures = []

            def note_audit_failure(record):
                """The audit only logs its own errors, which must not let a test pass."""
                if "the audit failed" in record.getMessage():
                    failures.append(record.getMessage())
                return True

            def main(me):
                torch.ones(1, device=me.device).add(1).item()
                if me.world_size > 1:  # start-up skew must not count against a test's deadline
                    dist.all_reduce(torch.zeros(1, device=me.device))
                logging.getLogger("graphlife").addFilter(note_audit_failure)
                result = body(me)
                assert not failures
                if not leaks:
                    testing.assert_no_leaks()
                return result

            return testing.run_ranks(main, world_size, device=device, **options)

        return start

    return on_ranks
