"""Every operation, on every transport and schedule, against float64 and under stress."""

import contextlib
import hashlib
import itertools
import random
import shutil
import struct
import sys
import time

import pytest
import torch
import torch.distributed as dist

from graphlife import ChannelBroken
from graphlife.comm import calibration
from graphlife.comm.channel import STATE_OFFSET
from graphlife.comm.schedules import Operation, Plan, Schedule
from tests.support import importable, references
from tests.support.helpers import (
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
from tests.support.references import exercise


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
                calls = [item.text for item in boot._scope.manifest if " by " in item.text]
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
        with calibration.override({**dict.fromkeys(Operation, heads), Operation.ALL_REDUCE: sums}):
            reduce = communicator(me, transport=transport)
            dcp = exchange(me, transport=transport, max_tokens=256, num_heads=4, head_dim=64)
        # The ranks' inputs, a residual, and the ranks' queries, which are full of reserved words.
        data = torch.zeros(9, 1 << 17, dtype=torch.bfloat16, device=me.device)
        numbers = torch.arange(11 << 17, device=me.device).view(11, -1)  # and two rows of sums
        dice, calls, places = random.Random(0), [], []  # a place says which number is expected
        shards = torch.tensor(dice.choices(range(4), k=4096), device=me.device).view(-1, 4)
        lses = torch.where(shards == me.rank, 1.0, -torch.inf)  # one shard of each row is not empty
        for _ in range(1001):
            start, kind = 8 * dice.randrange(1 << 13), dice.choice("sssngm")
            size = 8 * int(2 ** dice.uniform(0, 13)) if kind == "s" else 256 << dice.randrange(8)
            x, where = data[:, start:][:, :size], numbers[:, start:][:, :size]
            if kind == "s":
                calls.append(lambda x=x: reduce.all_reduce(x[me.rank]))
                places.append(where[9])
            elif kind == "n":
                operands = x[me.rank].view(-1, 256), x[4].view(-1, 256), x[4, :256], 1e-6
                calls.append(lambda x=operands: reduce.all_reduce_add_rms_norm(*x)[1])
                places.append(where[10])
            elif kind == "g":
                q = x[5 + me.rank, :16384].view(-1, 1, 64)
                calls.append(lambda q=q: dcp.all_gather_heads(q))
                places.append(where[5:9, :16384].unflatten(1, (-1, 64)).transpose(0, 1))
            else:
                tokens = torch.arange(size // 256, device=me.device)
                rows = tokens + dice.randrange(512)
                operands = x[me.rank].view(-1, 4, 64), lses[rows]
                calls.append(lambda x=operands: dcp.lse_reduce(*x, base="e"))
                places.append(where.view(11, -1, 4, 64)[shards[rows, me.rank], tokens, me.rank])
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
                data[:5].random_(-30, 30, generator=generator)
                data[5:].view(torch.int16).random_(-4, 4, generator=generator)
                time.sleep(0.01 if replay % 100 == me.rank else 0)
                graph.replay()
                expected = torch.cat([data.flatten(), data[:4].sum(0), data[:5].sum(0)])
                wrong += (found.view(torch.int16) != expected.view(torch.int16)[places]).sum()
            return int(wrong)

    assert wrong_values == [0] * 4


def set_epoch(me, channel, epoch):
    own = channel.buffer.regions[channel.buffer.index]
    if me.device.type == "cuda":
        from graphlife.devices.cuda.driver import call, cu

        finished, started = (16 * epoch - 1) % 2**32, (epoch << 32) - 1
        state = struct.pack("<IiQ", finished, -1, started)  # as in `Header`
        call(cu.cuMemcpyHtoD, own.local + STATE_OFFSET, state, len(state))
    else:
        for rank in range(me.world_size):
            own.store(STATE_OFFSET + 12 * rank, epoch)
    synchronize(me)
    dist.barrier()


def test_the_epoch_wraps_with_a_slow_rank(run_together):
    @run_together(3)
    def _(me):
        for schedule, wrap in itertools.product(schedules(me), (2**28, 2**31, 2**32)):
            with scheduled(schedule), session(me, disposable=True) as boot:
                reduce, results = communicator(me), []
                set_epoch(me, reduce._channels.for_call(boot._scope), wrap - 5)
                for seed, size in enumerate(4 * [8, 40_000, 1000]):
                    time.sleep(0.01 if me.rank == 1 else 0)
                    results.append((reduce.all_reduce(part(me, size, seed)), size, seed))
                assert all(torch.equal(y, total(me, size, seed)) for y, size, seed in results)


def test_every_kernel_gives_up_on_a_peer_that_never_comes(run_together, tmp_path):
    """Two wait out their deadline. The others find that the peer has left, which is quicker."""

    @run_together(3)
    def _(me):
        cases = [
            (communicator, references.sum_case(me, 64, torch.float32)),
            (communicator, references.sum_case(me, 1 << 17, torch.float32)),
            (communicator, references.norm_case(me, (3, 64), torch.float16)),
            (communicator, references.norm_case(me, (33, 4096), torch.float32)),
            (exchange, references.gather_case(me, (3, 2, 16), torch.float8_e4m3fn)),
            (exchange, references.merge_case(me, (3, 6, 16), torch.float16, "e", return_lse=True)),
        ]
        trials = itertools.product(transports(me), schedules(me), cases)
        overdue = [(transports(me)[0], Schedule.PUSH, cases[0]), ("host", Schedule.PULL, cases[0])]
        for number, trial in enumerate(trials):
            (transport, schedule, (make, case)), broken = trial, tmp_path / f"broken-{number}"
            timeout = SHORT if trial in overdue else 60
            sizes = {"max_bytes": 1 << 20} if make is communicator else {}
            with scheduled(schedule):
                made = make(me, transport=transport, timeout=timeout, **sizes)
            inputs = case.inputs(0)
            with session(me) as boot, boot.capture("step") as graph:
                results = case.call(made, *inputs)
            results = results if isinstance(results, tuple) else (results,)
            if me.rank == 1 and trial in overdue:
                wait_for(broken)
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
                broken.touch()
            boot.close()
            with session(me, disposable=True):
                case.check(0, case.call(made, *inputs))


@pytest.mark.cuda
@pytest.mark.parametrize("planted", [False, True])
def test_memcheck_finds_only_a_planted_overrun(planted):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer")
    options = ["--tool", "memcheck", "--target-processes", "all", "--kernel-name", "kns=graphlife"]
    options += ["--report-api-errors", "no"]  # cuda-bindings asks the driver for absent functions
    script = [sys.executable, "-m", "tests.support.memcheck", *["planted"][:planted]]
    done = command(sanitizer, *options, *script, status=None, env=importable())
    assert ("Invalid __global__ write" in done.stdout) == planted, done.stdout + done.stderr
    if not planted:
        assert "all checked" in done.stdout and "ERROR SUMMARY: 0 errors" in done.stdout, done
