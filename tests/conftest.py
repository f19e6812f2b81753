"""Tests that take ``device`` or ``run`` have one body for the CPU and for CUDA."""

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


@pytest.fixture
def run(device):
    """``@run(n)`` runs the function below it on ``n`` ranks at once, and yields their results."""

    def on_ranks(world_size=1, *, leaks=False, **options):
        def start(body):
            def main(me):
                torch.ones(1, device=me.device).add(1).item()
                if me.world_size > 1:  # start-up skew must not count against a test's deadline
                    dist.all_reduce(torch.zeros(1, device=me.device))
                result = body(me)
                if not leaks:
                    testing.assert_no_leaks()
                return result

            return testing.run_ranks(main, world_size, device=device, **options)

        return start

    return on_ranks
