"""What the tests of the monitor share."""

import functools
import json
import time

import torch
from prometheus_client.parser import text_string_to_metric_families

from graphlife import testing
from graphlife.devices.cpu import device as cpu
from graphlife.monitor.record import Record
from tests.support.helpers import python
from tests.support.runners import rows, running

STALL = 3
PATIENCE = 60


def watched(folder):
    """The ranks' variables."""
    return {"GRAPHLIFE_STALL": str(STALL), "GRAPHLIFE_LOG_DIR": str(folder)}


def all_events(folder, *names):
    """Of every rank. A line that is still being written is left out."""
    texts = (path.read_text() for path in sorted(folder.glob("rank-*.jsonl")))
    events = (json.loads(line) for text in texts for line in text.split("\n")[:-1])
    return [event for event in events if not names or event["event"] in names]


def alarms(folder):
    return [event for event in all_events(folder) if event["level"] != "info"]


def until(find):
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def await_event(folder, name):
    return until(lambda: all_events(folder, name))[0]


def record_of(folder, rank=0):
    (path,) = folder.glob(f"flight/rank-{rank}-*.record")
    return Record(path.read_bytes())


def report(folder, status):
    return json.loads(python("-m", "graphlife", "report", folder, "--json", status=status).stdout)


def served(folder):
    """Logs two ranks that serve batches of 5, 17 and 64 rows, and returns the folder."""

    def serve(me):
        sizes, options = (1, 2, 8, 32), {"check": "off"}
        with running(me, torch.neg, rows(me, 64), sizes=sizes, options=options) as decode:
            for n in [5] * 20 + [17] * 10 + [64]:
                decode(n)

    testing.run_ranks(serve, 2, env=watched(folder))
    return folder


def slow_kernel(me, seconds):
    """Returns a call that keeps the device busy, in a graph too."""
    if me.device.type == "cuda":
        from tests.support import triton_kernels

        (wait := triton_kernels.wait[(1,)])(0.0)
        return lambda: wait(float(seconds))

    @torch.library.custom_op("monitoring::sleep", mutates_args=["x"])
    def sleep(x: torch.Tensor) -> None:
        time.sleep(seconds)

    x = torch.zeros(1)
    return lambda: sleep(x)


def wild_read(device):
    """Returns a call that reads at an offset, and that offset. A large one is an illegal access."""
    offset = torch.zeros(1, dtype=torch.long, device=device)
    if device.type == "cuda":
        from tests.support import triton_kernels

        kernel = triton_kernels.read[(1,)]
    else:

        @torch.library.custom_op("monitoring::read", mutates_args=["x"])
        def kernel(x: torch.Tensor, offset: torch.Tensor) -> None:
            """The CPU device has no faults, so it is made to answer as a GPU does after one."""
            if offset.item():
                cpu.CpuDevice.fault = lambda device: "CUDA_ERROR_ILLEGAL_ADDRESS"
                cpu._ImmediateWriter.write = lambda *arguments: False

    read = functools.partial(kernel, torch.zeros(1, device=device), offset)
    read()
    return read, offset


def samples(text):
    """Maps each of graphlife's series, as its short name and its labels' values, to its value."""
    found = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {
        (each.name.removeprefix("graphlife_"), *map(each.labels.get, order)): each.value
        for each in found
        if each.name.startswith("graphlife_")
        for order in [["rank", *sorted(each.labels.keys() - {"rank", "replica"}, reverse=True)]]
    }
