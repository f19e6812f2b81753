"""Ranks whose calls differ, and calls that overlap: a named error at once, and no number."""

import contextlib
import functools
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import torch
import torch.distributed as dist

from graphlife import CaptureAborted, ChannelBroken, configure_logging, live_resources
from graphlife.comm import calibration
from graphlife.comm.identity import Identity, text
from graphlife.comm.schedules import Operation, Plan, Schedule
from tests.support.helpers import (
    SHORT,
    backend_for,
    capture_in,
    communicator,
    exchange,
    logged,
    part,
    scheduled,
    schedules,
    session,
    synchronize,
    total,
    transports,
    wait_for,
)

NEVER = 3600
"""A timeout that would fail the test, so the error cannot have come from it."""


def ones(me, *shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, device=me.device)


def summing(*shape, dtype=torch.float16):
    def prepare(me, reduce):
        return functools.partial(reduce.all_reduce, ones(me, *shape, dtype=dtype))

    return prepare, f" of {str(dtype).removeprefix('torch.')}{list(shape)}"


def norming(rows, columns, eps):
    def prepare(me, reduce):
        x = ones(me, rows, columns)
        return functools.partial(reduce.all_reduce_add_rms_norm, x, x, x.new_ones(columns), eps)

    return prepare, f" with norm (eps {eps}) of float16[{rows}, {columns}]"


def gathering(tokens, dtype=torch.float16):
    def prepare(me, dcp):
        return functools.partial(dcp.all_gather_heads, ones(me, tokens, 2, 16).to(dtype))

    return prepare, f" gather of {str(dtype).removeprefix('torch.')}[{tokens}, 2, 16]"


def merging(tokens, base):
    def prepare(me, dcp):
        out = ones(me, tokens, 2 * me.world_size, 16)
        lse = out[..., 0].float()
        return functools.partial(dcp.lse_reduce, out, lse, base=base, return_lse=True)

    return prepare, f" merge in base {base} of float16[{tokens}, "


SUMS = [
    (summing(64), summing(64, dtype=torch.bfloat16)),
    (summing(5, dtype=torch.float32), summing(8, dtype=torch.float32)),
    (summing(4, 64), summing(256)),
    (summing(0, 64), summing(4, 64)),
    (summing(8), summing(300_000)),
    (summing(16_384), summing(8192)),
    (summing(4, 64), norming(4, 64, 1e-6)),
    (norming(80, 4096, 1e-5), norming(80, 4096, 1e-6)),  # the norm is a launch of its own
]
HEADS = [
    (gathering(3), gathering(600)),
    (gathering(3, torch.float8_e4m3fn), gathering(3, torch.float8_e5m2)),
    (gathering(3), merging(3, "e")),
    (merging(600, "e"), merging(600, "2")),
    (merging(0, "e"), merging(3, "e")),
]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def are_nan(results):
    return all(result.float().isnan().all() for result in results)


def error_of(me, call):
    """Returns the text of what ``call`` raises. On a GPU it gives NaN, and the next raises."""
    if me.device.type == "cuda":
        results = as_tuple(call())
        synchronize(me)
        assert are_nan(result for result in results if result is not None)
    with pytest.raises(ChannelBroken) as raised:
        call()
    return str(raised.value)


def check_eager_mismatch(me, made, calls):
    """The last rank makes the second call, and all others the first."""
    is_odd = me.rank == me.world_size - 1
    (prepare, ours), (_, theirs) = calls[is_odd], calls[not is_odd]
    with contextlib.closing(made):
        said = error_of(me, prepare(me, made))
    peer = 0 if is_odd else me.world_size - 1
    assert f"rank {me.rank} called {made._name}{ours}" in said, said
    assert any(f"rank {r} called {made._name}{theirs}" in said for r in (peer, 1)), said


@pytest.mark.parametrize("world_size", [2, 3])
def test_eager_calls_that_differ_are_both_named(run_together, world_size):
    @run_together(world_size)
    def _(me):
        for transport, schedule in itertools.product(transports(me), schedules(me)):
            options = {"transport": transport, "timeout": NEVER}
            with scheduled(schedule):
                for calls in SUMS:
                    check_eager_mismatch(me, communicator(me, max_bytes=1 << 20, **options), calls)
                for calls in HEADS if schedule.shots == 1 else ():
                    check_eager_mismatch(me, exchange(me, max_tokens=600, **options), calls)


@pytest.mark.cuda
def test_calls_of_different_schedules_are_both_named(run_together):
    @run_together(3)
    def _(me):
        for small, large in itertools.permutations(Schedule, 2):
            with calibration.override({Operation.ALL_REDUCE: Plan(((0, small), (4096, large)))}):
                reduce = communicator(me, timeout=NEVER)
            check_eager_mismatch(me, reduce, (summing(1024), summing(16_384)))


@pytest.mark.parametrize("backend", ["gloo", "own"])
@pytest.mark.parametrize("max_bytes", [0, 64])
def test_eager_fallbacks_that_differ_are_both_named(run, device, backend, max_bytes):
    """gloo would end the process. With 64 bytes, the last two have a kernel on one side."""
    if backend == "own" and (device == "cpu" or not max_bytes):
        pytest.skip("NCCL's calls are compared on a channel")

    @run(3, backend="gloo" if backend == "gloo" else "nccl")
    def _(me):
        pairs = [(summing(64), summing(64, dtype=torch.bfloat16))]
        if backend == "gloo":  # NCCL itself would hang
            pairs += [(summing(64), summing(4096)), (summing(64), summing(64, dtype=torch.int32))]
            pairs += [(summing(0), summing(64)), (summing(64), summing(8))]
        for calls in pairs:
            reduce = communicator(me, max_bytes=max_bytes, timeout=NEVER)
            with contextlib.closing(reduce), pytest.raises(ChannelBroken) as raised:
                call = calls[me.rank == 2][0](me, reduce)
                assert are_nan([call()])
                synchronize(me)
                call()
            assert all(said in str(raised.value) for _, said in calls)
        dist.all_reduce(check := ones(me, 1))
        assert check.item() == 3  # the group is as good as before


@pytest.mark.parametrize("route", ["kernel", "fallback", "no channel"])
def test_ranks_that_replay_different_graphs_of_one_size(run, device, style, route):
    if (device, route) == ("cuda", "no channel"):
        pytest.skip("NCCL's calls are compared on a channel")

    @run(2, backend=backend_for(device))
    def _(me):
        max_bytes = {"kernel": 1024, "fallback": 16, "no channel": 0}[route]
        reduce, x = communicator(me, max_bytes=max_bytes, timeout=NEVER), ones(me, 4, 64)
        with session(me, timeout=NEVER) as boot:
            reduce.warmup()
            target = capture_in(boot, style, "target", lambda: reduce.all_reduce(x * 1))
            draft = capture_in(boot, style, "draft", lambda: reduce.all_reduce(x * 100))
        for (graph, y), expected in ((target, 2), (draft, 200)):
            graph.replay()
            assert y.eq(expected).all()
        graph, y = draft if me.rank else target
        said = error_of(me, graph.replay)
        for rank, label in enumerate(boot.graphs):
            named = said.partition(f"rank {rank} called ")[2].partition(", but ")[0]
            assert f"as call 1 of graph {label!r}" in named
        assert are_nan([y])
        boot.close()


def test_a_replay_against_an_eager_call_on_its_channel_aborts_the_session(run):
    @run(2)
    def _(me):
        reduce, x = communicator(me, timeout=NEVER), part(me)
        with pytest.raises(CaptureAborted) as raised, session(me) as boot:
            with boot.capture("step") as graph:
                reduce.all_reduce(x)
            graph.replay() if me.rank else reduce.all_reduce(x)
        assert "eagerly" in str(raised.value) and "call 1 of graph 'step'" in str(raised.value)


@pytest.mark.parametrize("other", ["an eager call", "a twin session's graph"])
def test_calls_on_different_channels_time_out(run, other):
    @run(2)
    def _(me):
        reduce, x, graphs = communicator(me, timeout=SHORT), part(me), []
        reduce.warmup()
        for boot in (boots := [session(me), session(me)]):
            with boot, boot.capture("step") as graph:
                reduce.all_reduce(x)
            graphs.append(graph.replay)
        instead = graphs[1] if "graph" in other else lambda: reduce.all_reduce(x)
        assert "did not send its part" in error_of(me, instead if me.rank else graphs[0])
        dist.barrier()
        for owner in (*boots, reduce):
            owner.close()


def test_what_only_shapes_a_ranks_own_result_may_differ(run):
    """So may the calls that other groups make in the same graph."""

    @run(3)
    def _(me):
        pair = dist.new_group([0, 1])
        dcp, out = exchange(me), ones(me, 3, 6, 16)
        reduce = communicator(attrs.evolve(me, group=pair)) if me.rank < 2 else None
        options = {"return_lse": me.rank == 1, "head_major": me.rank == 2}
        with session(me, disposable=True) as boot:
            with boot.capture("step") as graph:
                if reduce:
                    reduce.all_reduce(out)
                merged = as_tuple(dcp.lse_reduce(out, out[..., 0].float(), base="e", **options))[0]
            graph.replay()
            assert merged.eq(1).all()


def test_ranks_that_capture_different_eps_do_not_commit(run):
    @run(2)
    def _(me):
        call = norming(4, 64, [1e-5, 1e-6][me.rank])[0](me, communicator(me))
        mismatch = pytest.raises(CaptureAborted, match=r"eps 1e-05.*eps 1e-06")
        with mismatch, session(me) as boot, boot.capture("step"):
            call()


def test_a_long_description_keeps_both_ends_and_all_of_it_counts():
    one, other = (Identity.of(f"sum of {'é' * 200}{n}{'é' * 200} in graph 'a'") for n in (1, 2))
    assert one.tag != other.tag and len(one.description) == len(Identity.of("").description)
    assert text(one.description).startswith("sum of") and text(one.description).endswith("'a'")


def test_close_raises_the_fault_of_the_last_eager_call(run, tmp_path):
    @run(2)
    def _(me):
        configure_logging(tmp_path)
        reduce = communicator(me)
        reduce.warmup()
        if me.device.type == "cpu":  # a call raises by itself there, so undo that it has
            with pytest.raises(ChannelBroken):
                reduce.all_reduce(part(me, 64 << me.rank))
            (channel,) = reduce._channels._open.values()
            channel._entry.has_raised = False
        else:
            assert are_nan([reduce.all_reduce(part(me, 64 << me.rank))])
        with pytest.raises(ChannelBroken, match=r"float32\[128\]"):
            reduce.close()
        assert live_resources() == []
        reduce.close()

    assert [event["cause"] for event in logged(tmp_path, "channel.broken")] == ["mismatch"]


def check_in_threads(me, jobs):
    """Runs each job again and again on a thread. Returns how many ended in an error."""

    def repeat(job, expected):
        threading.current_thread().name = f"sums to {expected}"
        try:
            for _ in range(50):
                y = job()
                assert (y.eq(expected) | y.isnan()).all()
                if y.isnan().any():
                    synchronize(me)
                    job()
                    pytest.fail("NaN, and then no error")
        except ChannelBroken:
            return 1
        return 0

    with ThreadPoolExecutor(len(jobs)) as threads:
        futures = [threads.submit(repeat, *job) for job in (jobs[::-1] if me.rank else jobs)]
        return sum(future.result() for future in futures)


@pytest.mark.parametrize("max_bytes", [0, 1024])
def test_two_threads_on_one_communicator_get_right_sums_or_an_error(run, max_bytes):
    @run(2)
    def _(me):
        reduce = communicator(me, max_bytes=max_bytes, timeout=SHORT)
        call = reduce.all_reduce
        check_in_threads(me, [(lambda n=n: call(n * ones(me, 64)), 2 * n) for n in (1, 100)])
        with contextlib.suppress(ChannelBroken):
            reduce.close()


def test_threads_that_take_turns_in_different_orders_are_named(run):
    """Their calls never overlap, and have one shape."""

    @run(2)
    def _(me):
        with (
            contextlib.closing(communicator(me, timeout=NEVER)) as reduce,
            ThreadPoolExecutor(1, ["draft", "target"][me.rank]) as thread,
        ):
            said = thread.submit(error_of, me, lambda: reduce.all_reduce(part(me))).result()
        assert "thread 'draft_0'" in said and "thread 'target_0'" in said


def test_a_thread_that_is_renamed_for_each_job_goes_by_its_present_name(run):
    @run(2)
    def _(me):
        reduce = communicator(me, timeout=NEVER)

        def job(name):
            threading.current_thread().name = name
            return reduce.all_reduce(part(me))

        with contextlib.closing(reduce), ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(job, "target").result(), total(me))
            differs = functools.partial(job, ["target", "draft"][me.rank])
            said = pool.submit(error_of, me, differs).result()
        assert "thread 'draft'" in said and "thread 'target'" in said


def test_threads_with_default_names_match_however_many_a_rank_has_made(run):
    @run(2)
    def _(me):
        idle = ThreadPoolExecutor(1)
        for _ in range(3 * me.rank):
            threading.Thread(), idle.submit(int).result()
        with contextlib.closing(communicator(me)) as reduce, ThreadPoolExecutor(1) as pool:
            sums = [pool.submit(reduce.all_reduce, part(me)).result()]
            thread = threading.Thread(target=lambda: sums.append(reduce.all_reduce(part(me))))
            thread.start()
            thread.join(60)
            assert [torch.equal(each, total(me)) for each in sums] == [True, True]


def test_a_rank_that_comes_after_its_peer_gave_up_fails_that_call_too(run, tmp_path):
    @run(2)
    def _(me):
        for schedule in schedules(me):
            with scheduled(schedule), contextlib.closing(communicator(me, timeout=SHORT)) as reduce:
                reduce.warmup()
                if me.rank == 1:
                    wait_for(tmp_path / schedule)
                said = error_of(me, functools.partial(reduce.all_reduce, part(me)))
                (tmp_path / schedule).touch()
                assert ("rank 0 left" if me.rank else "rank 1 did not send") in said
                dist.barrier()


def test_a_peer_that_gave_up_first_is_not_blamed_for_the_absent_one(run, tmp_path):
    @run(3)
    def _(me):
        timeout = SHORT if me.rank == 0 else 2 * SHORT
        with contextlib.closing(communicator(me, timeout=timeout)) as reduce:
            reduce.warmup()
            if me.rank != 1:
                said = error_of(me, functools.partial(reduce.all_reduce, part(me)))
                assert "rank 1 did not send" in said
                (tmp_path / str(me.rank)).touch()
            wait_for(tmp_path / "2")


def test_any_thread_may_replay_and_threads_of_one_name_may_call(run):
    @run(2)
    def _(me):
        reduce, x = communicator(me), part(me)
        with session(me) as boot, boot.capture("step") as graph:
            y = reduce.all_reduce(x)
        with ThreadPoolExecutor(1, "serving") as thread:
            assert torch.equal(thread.submit(reduce.all_reduce, x).result(), total(me))
            thread.submit(graph.replay).result() if me.rank else graph.replay()
        assert torch.equal(y, total(me))
        reduce._names_threads = False  # as in an engine
        with ThreadPoolExecutor(1, f"rank {me.rank}") as thread:
            assert torch.equal(thread.submit(reduce.all_reduce, x).result(), total(me))
        boot.close()
        reduce.close()


@pytest.mark.parametrize("sizes", [(4096, 4096), (64, 100_000), (100_000, None)])
def test_graphs_of_one_session_that_overlap_give_right_sums_or_an_error(run_together, sizes):
    """``None`` stands for the first graph again. On the CPU, threads stand where streams do."""

    @run_together(2)
    def _(me):
        for transport, schedule in itertools.product(transports(me), schedules(me)):
            with scheduled(schedule):
                reduce = communicator(me, transport=transport, timeout=SHORT)
            inputs = [n * ones(me, size) for n, size in zip((1, 100), sizes, strict=True) if size]
            graphs, sums = [], []
            with session(me) as boot:
                for n, x in enumerate(inputs):
                    with boot.capture(f"step/{n}") as graph:
                        sums += [(reduce.all_reduce(x), 2 * 100**n) for _ in range(20)]
                    graphs.append(graph)
            with contextlib.suppress(ChannelBroken):
                for _ in range(10):
                    replay_at_once(me, graphs[0], graphs[-1])
                    assert all((y.eq(n) | y.isnan()).all() for y, n in sums)
                    if not all(y.eq(n).all() for y, n in sums):
                        graphs[0].replay()
                        pytest.fail("NaN, and then no error")
            synchronize(me)
            assert all((y.eq(n) | y.isnan()).all() for y, n in sums if me.device.type == "cpu")
            with contextlib.suppress(ChannelBroken):
                boot.close()


def replay_at_once(me, *graphs):
    if me.device.type == "cuda":
        for graph in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        synchronize(me)
    else:
        with ThreadPoolExecutor(len(graphs)) as threads:
            list(threads.map(lambda graph: graph.replay(), graphs))


@pytest.mark.cuda
def test_a_graph_that_starts_during_another_is_named(run, tmp_path):
    @run(2)
    def _(me):
        reduce, x = communicator(me, timeout=NEVER), part(me)
        with session(me) as boot:
            steps = [capture_in(boot, "own", n, lambda: reduce.all_reduce(x)) for n in "ab"]
        if me.rank == 0:  # whichever comes first waits for rank 1, which never comes
            replay_at_once(me, *(graph for graph, _ in steps))
            assert are_nan(y for _, y in steps)
            with pytest.raises(ChannelBroken, match=r"graph '[ab]' during another call"):
                steps[0][0].replay()
            (tmp_path / "broken").touch()
        wait_for(tmp_path / "broken")
        boot.close()


@pytest.mark.parametrize("seed", range(2))
def test_ranks_that_diverge_at_random_never_get_a_wrong_number(run_together, seed):
    @run_together(3)
    def _(me):
        dice = random.Random(seed)
        for _ in range(6):
            with scheduled(dice.choice(schedules(me))):
                reduce = communicator(me, timeout=NEVER)
            sizes = dice.choices([0, 5, 8, 1000, 40_000], k=4)
            inputs = [part(me, size, n) for n, size in enumerate(sizes)]
            with session(me) as boot:
                work = [functools.partial(reduce.all_reduce, x) for x in inputs]
                steps = [capture_in(boot, "own", str(n), call) for n, call in enumerate(work)]
            for n in dice.choices(range(4), k=dice.randrange(8)):
                steps[n][0].replay()
                assert torch.equal(steps[n][1], total(me, sizes[n], n))
            graph, y = steps[dice.sample(range(4), 2)[me.rank == dice.randrange(3)]]
            assert "but rank" in error_of(me, graph.replay)
            assert are_nan([y]) or (me.device.type == "cpu" and len(y) == 5)  # a copy comes later
            boot.close()
