"""Every operation, on every transport and schedule, against float64 and under stress."""

import contextlib
import hashlib
import itertools
import random
import shutil
import sys
import time

import pytest
import references
import torch
import torch.distributed as dist
from helpers import (
    ROOT,
    SHORT,
    SLACK,
    command,
    communicator,
    exchange,
    part,
    scheduled,
    schedules,
    session,
    synchronize,
    total,
    transports,
    wait_for,
)
from references import exercise

from graphlife import ChannelBroken
from graphlife.comm import calibration
from graphlife.comm.schedules import Operation, Plan, Schedule
from graphlife.resources.channel import PROTOCOL_OFFSET


@pytest.mark.parametrize("world_size", range(2, 9))
def test_every_operation_matches_float64_eager_and_replayed(run_together, world_size):
    geometries = [
        {"max_tokens": 33, "num_heads": 32 // world_size + 1, "head_dim": 512, "query_dim": 576},
        {"max_tokens": 70, "num_heads": 3, "head_dim": 72, "query_dim": 16},  # rows cross warps
    ]
    for geometry in geometries:
        geometry["num_heads"] *= world_size

    @run_together(world_size)
    def digests(me):
        digest = hashlib.sha256()
        for transport, schedule in itertools.product(transports(me), schedules(me)):
            with contextlib.ExitStack() as stack, scheduled(schedule):
                reduce = communicator(me, max_bytes=references.LARGEST_SUM, transport=transport)
                boot = stack.enter_context(session(me, disposable=True, audit="off"))
                for result in exercise(boot, reduce, references.sum_cases(me)):
                    if isinstance(result, tuple):
                        digest.update(result[0].view(torch.uint8).cpu().numpy().tobytes())
                for geometry in geometries if schedule.shots == 1 else ():
                    dcp = exchange(me, transport=transport, **geometry)
                    exercise(boot, dcp, references.dcp_cases(me, **geometry), str(geometry))
                calls = [item.text for item in boot._owner.manifest if " by " in item.text]
                assert calls and all(" by kernel" in call for call in calls)
        return digest.hexdigest()

    assert len(set(digests)) == 1  # of the norms, whose bits no reference fixes


def stall(me):
    """Holds up this rank's next collective, in a graph too."""
    if me.device.type == "cuda":
        torch.cuda._sleep(20_000)


@pytest.mark.parametrize("transport", ["peer", "host"])
def test_many_calls_of_mixed_sizes_with_a_skewed_rank(run_together, device, transport):
    """Over a million on a GPU's own memory. The data are whole numbers, and new in each replay."""
    replays = 1 if device == "cpu" else {"peer": 1000, "host": 100}[transport]
    sums = Plan(tuple(zip((0, 200, 3000, 9000, 40_000), [*Schedule, Schedule.PUSH], strict=True)))
    heads = Plan(((0, Schedule.PUSH), (1500, Schedule.PULL), (9000, Schedule.PUSH)))

    @run_together(4)
    def wrong_values(me):
        with calibration.imposed({**dict.fromkeys(Operation, heads), Operation.ALL_REDUCE: sums}):
            reduce = communicator(me, transport=transport)
            dcp = exchange(me, transport=transport, max_tokens=256, num_heads=4, head_dim=64)
        data = torch.zeros(4, 1 << 17, dtype=torch.bfloat16, device=me.device)
        numbers = torch.arange(data.numel(), device=me.device).view(data.shape)
        lse, dice = torch.zeros(256, 4, device=me.device), random.Random(0)
        calls, places = [], []  # a place is an index into the data, their sums, or their means
        for _ in range(1001):
            start, kind = 8 * dice.randrange(1 << 13), dice.choice("ssssgm")
            size = 8 * int(2 ** dice.uniform(0, 13)) if kind == "s" else 256 << dice.randrange(8)
            x, where = data[me.rank, start:][:size], numbers[:, start:][:, :size]
            if kind == "s":
                calls.append(lambda x=x: reduce.all_reduce(x))
                places.append(where[0] + data.numel())
            elif kind == "g":
                calls.append(lambda x=x: dcp.all_gather_heads(x[:16384].view(-1, 1, 64)))
                places.append(where[:, :16384].unflatten(1, (-1, 64)).transpose(0, 1))
            else:
                out = x.view(-1, 4, 64)
                calls.append(lambda out=out: dcp.lse_reduce(out, lse[: len(out)], base="e"))
                places.append(where[0].view(-1, 4, 64)[:, me.rank] + 5 * data.shape[1])
        places, results = torch.cat([place.flatten() for place in places]), []

        with session(me, disposable=True, audit="off") as boot:
            with boot.capture("all") as graph:
                for number, call in enumerate(calls):
                    if me.rank == (3 if number % 7 == 0 else number % 97):
                        stall(me)
                    results.append(call().flatten())
                found = torch.cat(results)
            generator, wrong = torch.Generator(me.device).manual_seed(0), 0
            for replay in range(replays):
                data.random_(-30, 30, generator=generator)
                time.sleep(0.01 if replay % 100 == me.rank else 0)
                graph.replay()
                expected = torch.cat([data.flatten(), data.sum(0), data.mean(0)])[places]
                wrong += (found != expected).sum()
            return int(wrong)

    assert wrong_values == [0] * 4


def set_epoch(me, channel, epoch):
    own = channel.mesh.regions[channel.mesh.index]
    if me.device.type == "cuda":
        from graphlife.devices.cuda.driver import call, cu

        call(cu.cuMemsetD32, own.local + PROTOCOL_OFFSET, epoch, 16)
    else:
        for rank in range(me.world_size):
            own.store(PROTOCOL_OFFSET + 12 * rank, epoch)
    synchronize(me)
    dist.barrier()


def test_the_epoch_wraps_with_a_slow_rank(run_together):
    @run_together(3)
    def _(me):
        for schedule, wrap in itertools.product(schedules(me), (2**31, 2**32)):
            with scheduled(schedule), session(me, disposable=True) as boot:
                reduce, results = communicator(me), []
                set_epoch(me, reduce._channels.for_call(boot._owner), wrap - 5)
                for seed, size in enumerate(4 * [8, 40_000, 1000]):
                    time.sleep(0.01 if me.rank == 1 else 0)
                    results.append((reduce.all_reduce(part(me, size, seed)), size, seed))
                assert all(torch.equal(y, total(me, size, seed)) for y, size, seed in results)


def test_every_kernel_gives_up_on_a_peer_that_never_comes(run_together, tmp_path):
    """One waits out its deadline. The others find that the peer has left, since that is quicker."""

    @run_together(3)
    def _(me):
        cases = [
            (communicator, references.sum_case(me, 64, torch.float32)),
            (communicator, references.sum_case(me, 1 << 17, torch.float32)),
            (communicator, references.norm_case(me, (3, 64), torch.float16)),
            (exchange, references.gather_case(me, (3, 2, 16), torch.float8_e4m3fn)),
            (exchange, references.merge_case(me, (3, 6, 16), torch.float16, "e", return_lse=True)),
        ]
        trials = itertools.product(transports(me), schedules(me), cases)
        for number, (transport, schedule, (make, case)) in enumerate(trials):
            sizes = {"max_bytes": 1 << 19} if make is communicator else {}
            with scheduled(schedule):
                made = make(me, transport=transport, timeout=60 if number else SHORT, **sizes)
            inputs = case.inputs(0)
            with session(me) as boot, boot.capture("step") as graph:
                results = case.call(made, *inputs)
            results = results if isinstance(results, tuple) else (results,)
            if me.rank == 1 and not number:
                wait_for(tmp_path / "broken")
            elif me.rank != 1:
                for result in results:
                    result.zero_()
                began = time.monotonic()
                with pytest.raises(ChannelBroken, match=r"did not send|left it"):
                    graph.replay()
                    synchronize(me)
                    graph.replay()
                assert time.monotonic() - began < SHORT + SLACK
                assert all(result.float().isnan().all() for result in results)
                (tmp_path / "broken").touch()
            boot.close()
            with session(me, disposable=True):
                case.check(0, case.call(made, *inputs))


@pytest.mark.cuda
@pytest.mark.parametrize("planted", [False, True])
def test_memcheck_finds_only_a_planted_overrun(planted):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer")
    options = ["--tool", "memcheck", "--target-processes", "all", "--kernel-name", "kns=graphlife"]
    script = [sys.executable, ROOT / "tests" / "memcheck.py", *["planted"][:planted]]
    done = command(sanitizer, *options, *script, status=None)
    assert ("Invalid __global__ write" in done.stdout) == planted, done.stdout + done.stderr
    if not planted:
        assert "all checked" in done.stdout and "ERROR SUMMARY: 0 errors" in done.stdout, done
