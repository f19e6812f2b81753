"""A group with no calibration times its schedules and its own collective as it is first used."""

import contextlib
import itertools
import json
import math
import multiprocessing
import os
import random
import time

import pytest
import torch

from graphlife import ChannelBroken, UsageError, configure_logging
from graphlife.comm import calibration, timing, tuning
from graphlife.comm.calibration import Calibration, Topology
from graphlife.comm.kernels_cpu import CpuKernels
from graphlife.comm.schedules import DEFAULT_CUTOFF, GROUP, Operation, Plan, Schedule
from graphlife.testing import inject
from tests.support.helpers import (
    SHORT,
    backend_for,
    communicator,
    exchange,
    logged,
    part,
    session,
    total,
)

SUM, GATHER, MERGE = Operation
PLAN = Plan(((0, Schedule.PUSH),), cutoff=256)


@pytest.fixture
def path(monkeypatch):
    monkeypatch.delenv("GRAPHLIFE_TUNING")
    return calibration.location()


@pytest.fixture
def run_tuned(run_together, device, path, tmp_path):
    """Ranks tune with no time limit. On the CPU they do so too, and accept any noise."""

    def on_ranks(world_size=2, **options):
        def start(body):
            def main(me):
                configure_logging(tmp_path)
                tuning.SECONDS = 100
                if device == "cpu":
                    CpuKernels.is_worth_tuning = True
                    tuning.SLOWEST_LATENCY = timing._SPREAD = math.inf
                return body(me)

            return run_together(world_size, **{"backend": backend_for(device), **options})(main)

        return start

    return on_ranks


def distort(seconds):
    """The calls still run, but this rank's clock reads ``seconds(name, size)``."""
    prepare, run, sizes = timing.Timer._prepare, timing.Timer._run, []

    def noting_size(timer, operation, nbytes):
        sizes.append(nbytes)
        return prepare(timer, operation, nbytes)

    def misread(timer, key, call):
        run(timer, key, call)
        return lambda: seconds(key[1], sizes[-1])

    timing.Timer._prepare, timing.Timer._run = noting_size, misread
    return sizes


def sums_right(me, **options):
    """Return the cutoff of a new all-reduce, once it has given a right sum."""
    with contextlib.closing(communicator(me, **options)) as reduce:
        assert torch.equal(reduce.all_reduce(part(me)), total(me))
        return reduce._limits.get(SUM)


def stored_plans(path):
    (entry,) = json.loads(path.read_text())["topologies"]
    return entry["plans"]


def test_the_first_use_tunes_and_later_ones_read_the_file(run_tuned, path, tmp_path):
    @run_tuned(3)
    def plans(me):
        found = []
        torch.manual_seed(0)
        for make in (communicator, exchange) * 2:
            with contextlib.closing(make(me)) as made:
                found.append(made._plans)
        drawn = torch.rand(4, device=me.device)
        torch.manual_seed(0)
        assert torch.equal(drawn, torch.rand(4, device=me.device))
        assert found[:2] == found[2:]
        return found[0] | found[1]

    assert plans[0] == plans[1] == plans[2]
    assert (
        stored_plans(path) == json.loads(json.dumps(Calibration("", plans[0]).as_json()))["plans"]
    )
    assert all(plan.cutoff is not None for plan in plans[0].values())
    assert [e["name"] for e in logged(tmp_path, "tuning.finished")] == ["all_reduce#0", "dcp#1"]
    assert all(event["calibrated"] for event in logged(tmp_path, "communicator.opened"))


def test_the_slowest_ranks_times_decide(run_tuned, device, path):
    def on_rank_1(name, size):
        if name == GROUP:
            return 100e-6
        fixed, rate = {Schedule.PUSH: (1, 2), Schedule.TWO_SHOT_PULL: (20, 1)}.get(name, (50, 5))
        return 1e-6 * (fixed + rate * size / 1024)

    @run_tuned()
    def _(me):
        sizes = distort(on_rank_1 if me.rank else lambda name, size: 1e-7)
        sums_right(me)
        assert sizes[-1] < timing.LARGEST  # since the group's collective is far ahead by then

    if device == "cuda":
        expected = {"cutoff": 64 << 10, "schedules": [[0, "push"], [24 << 10, "two_shot_pull"]]}
    else:
        expected = {"cutoff": 32 << 10, "schedules": [[0, "push"]]}
    assert stored_plans(path) == {SUM: expected}


def test_a_kernel_that_always_wins_keeps_the_capacity_that_it_was_given(run_tuned):
    @run_tuned()
    def cutoffs(me):
        distort(lambda name, size: 1e-3 if name == GROUP else 1e-4)
        return sums_right(me), sums_right(me, max_bytes=2 * timing.LARGEST)

    assert cutoffs == [(timing.LARGEST, 2 * timing.LARGEST)] * 2


def test_a_burst_of_noise_is_measured_again(run_tuned, path):
    @run_tuned()
    def cutoffs(me):
        timing._SPREAD, burst = 1.2, itertools.count(200, 50)

        def seconds(name, size):
            is_disturbed = size == 8192 and sizes.count(size) == 1
            return 1e-6 * (next(burst) if is_disturbed else 10 if name == GROUP else size / 1024)

        sizes = distort(seconds)
        return sums_right(me), sizes.count(8192)

    assert cutoffs == [(8192, 2)] * 2


@pytest.mark.parametrize("trouble", ["not steady", "too slow", "other processes"])
def test_times_in_doubt_leave_the_defaults_and_store_nothing(run_tuned, path, tmp_path, trouble):
    @run_tuned()
    def cutoffs(me):
        tuning.SLOWEST_LATENCY, timing._SPREAD = 200e-6, 1.2
        tuning.SECONDS = 1 if trouble == "not steady" else 0
        noise = random.Random(0).random
        clocks = {
            "not steady": lambda *_: 1e-4 * noise() ** 40 + 1e-30,
            "too slow": lambda *_: 1e-6,
            "other processes": lambda *_: 2e-3,
        }
        distort(clocks[trouble] if me.rank else lambda *_: 1e-30)
        return sums_right(me)

    (warning,) = logged(tmp_path, "tuning.abandoned")
    assert trouble in warning["message"] and "graphlife bench" in warning["message"]
    assert cutoffs == [DEFAULT_CUTOFF] * 2 and not path.exists()


@pytest.mark.parametrize("place", ["channel", "samples"])
def test_a_failure_on_one_rank_spares_the_session(run_tuned, path, tmp_path, place):
    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError("no room")

    @run_tuned()
    def _(me):
        with contextlib.ExitStack() as stack:
            if place == "channel":
                stack.enter_context(inject("channel.export", run_out_of_memory, rank=1))
            elif me.rank:
                timing.Timer.sample = run_out_of_memory
            with session(me) as boot:
                reduce = communicator(me)
                assert reduce._limits == {SUM: DEFAULT_CUTOFF}
                assert torch.equal(reduce.all_reduce(part(me)), total(me))
        boot.close()
        reduce.close()

    (warning,) = logged(tmp_path, "tuning.abandoned")
    assert "rank 1 failed with OutOfMemoryError: no room" in warning["message"]
    assert not path.exists()


@pytest.mark.cpu
def test_a_rank_that_hangs_is_an_error_after_one_timeout(run_tuned):
    @run_tuned(leaks=True, may_die=[1])
    def _(me):
        if me.rank:
            timing.Timer.sample = lambda *_: time.sleep(3 * SHORT) or os._exit(0)
        with pytest.raises(ChannelBroken, match=r"all_reduce#0/tuning.*rank 1"):
            communicator(me, timeout=SHORT)


def test_a_wrong_result_takes_the_kernels_out_of_use(run_tuned, path, tmp_path):
    @run_tuned()
    def _(me):
        with calibration.override({}), contextlib.closing(communicator(me)) as reduce:
            kernels = type(reduce._kernels)
        right = kernels.all_reduce

        def losing_a_write(self, call, x, result):
            right(self, call, x, result)
            result[-1, -1, -1] += me.rank

        kernels.all_reduce = losing_a_write
        assert sums_right(me) is None

    (warning,) = logged(tmp_path, "route.fallback")
    assert "on rank 1, all_reduce by push differs from that by the process" in warning["message"]
    assert not path.exists()


@pytest.mark.parametrize("obstacle", ["a capture", "the variable"])
def test_no_rank_tunes_if_one_must_not(run_tuned, path, tmp_path, obstacle):
    @run_tuned()
    def _(me):
        if obstacle == "the variable":
            os.environ["GRAPHLIFE_TUNING"] = "off" if me.rank else "on"
            assert sums_right(me) == DEFAULT_CUTOFF
            return
        x = part(me)
        with session(me) as boot, boot.capture("step") as graph:
            reduce = communicator(me)
            result = reduce.all_reduce(x)
        graph.replay()
        assert torch.equal(result, total(me))
        boot.close()
        reduce.close()

    assert not path.exists() and not logged(tmp_path, "tuning.abandoned")


@pytest.mark.cpu
def test_the_cpu_device_does_not_tune_and_refuses_a_bad_value(run, path):
    @run(2)
    def _(me):
        assert sums_right(me) == DEFAULT_CUTOFF and not path.exists()
        os.environ["GRAPHLIFE_TUNING"] = "never"
        with pytest.raises(UsageError, match=r"GRAPHLIFE_TUNING is 'never'\. Use 'on' or 'off'"):
            communicator(me)


@pytest.mark.cuda
def test_a_gloo_group_gets_schedules_but_no_cutoff(run_tuned, path, tmp_path):
    assert run_tuned(backend="gloo")(sums_right) == [DEFAULT_CUTOFF] * 2
    assert logged(tmp_path, "tuning.finished") and not path.exists()


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="the ranks must share a GPU")
def test_ranks_that_take_turns_on_a_gpu_do_not_tune(run, path, tmp_path):
    @run(2, backend="nccl")
    def _(me):
        configure_logging(tmp_path)
        assert sums_right(me) == DEFAULT_CUTOFF

    (warning,) = logged(tmp_path, "tuning.abandoned")
    assert "other processes use the GPU" in warning["message"] and not path.exists()


@pytest.mark.parametrize("trouble", ["no folder", "damaged", "newer"])
def test_a_file_that_cannot_take_the_plans_is_left_alone(run_tuned, path, tmp_path, trouble):
    path.write_text(content := '{"graphlife_calibration": 2}' if trouble == "newer" else "{")

    @run_tuned()
    def _(me):
        if trouble == "no folder":  # as good as a read-only one, and also for root
            os.environ["GRAPHLIFE_CALIBRATION"] += "/calibration.json"
        distort(lambda name, size: 1e-6 * (10 if name == GROUP else size / 1024))
        assert sums_right(me) == sums_right(me) == 8192

    (warning,) = logged(tmp_path, "calibration.unsaved")
    assert "GRAPHLIFE_CALIBRATION" in warning["message"] and path.read_text() == content


def test_tuning_changes_no_stored_plan(path):
    gpus, other = Topology(("a", "b"), "peer"), Plan(((0, Schedule.PULL),), cutoff=1)
    calibration.save({gpus: Calibration("nccl", {SUM: PLAN})})
    calibration.extend(gpus, Calibration("gloo", {MERGE: other}))
    calibration.extend(gpus, Calibration("nccl", {SUM: other, GATHER: other}))
    assert calibration.find(gpus) == Calibration("nccl", {SUM: PLAN, GATHER: other})


def test_servers_that_start_together_lose_no_entry(path):
    topologies = [Topology((f"GPU {n}",), "peer") for n in range(12)]
    jobs = [(each, Calibration("nccl", {op: PLAN})) for each in topologies for op in Operation]
    with multiprocessing.get_context("fork").Pool(6) as pool:
        pool.starmap(calibration.extend, jobs, chunksize=1)
    whole = Calibration("nccl", dict.fromkeys(Operation, PLAN))
    assert [calibration.find(each) for each in topologies] == [whole] * 12
