"""One decision for all ranks, whatever one of them does."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from graphlife import (
    CaptureAborted,
    CaptureSession,
    GraphlifeError,
    OneShotAllReduce,
    configure_logging,
    shutdown,
)
from graphlife.comm.symmetric_buffer import SymmetricBuffer
from graphlife.core.consensus.store_group import STORE_TIMEOUT
from graphlife.testing import InjectedFault, inject
from tests.support.helpers import (
    SHORT,
    SLACK,
    communicator,
    group_of_its_own,
    logged,
    names,
    part,
    pid_of_the_stores_host,
    read_events,
    session,
    stopped,
    synchronize,
    total,
    wait_for,
)


@pytest.mark.parametrize("fault", ["raises", "exits", "stalls"])
def test_one_rank_fails_while_its_peers_wait_to_open_a_channel(run, fault, tmp_path):

    @run(3, may_die=[1])
    def outcomes(me):
        reduce, x = communicator(me), part(me)
        began = time.monotonic()
        with (
            pytest.raises((CaptureAborted, KeyError)) as raised,
            session(me, timeout=SHORT) as boot,
            CaptureSession("target") as target,
            target.capture("decode"),
        ):
            y = x * 2
            if me.rank == 1 and fault == "raises":
                raise KeyError("no such layer")
            if me.rank == 1 and fault == "exits":
                os._exit(3)
            if me.rank == 1:
                wait_for(tmp_path / "0")
                wait_for(tmp_path / "2")
            reduce.all_reduce(y)
        seconds = time.monotonic() - began
        (tmp_path / str(me.rank)).touch()
        assert (boot.state, target.state) == ("rolled_back", "rolled_back")
        if fault != "exits":  # the group is as good as before
            with session(me, disposable=True):
                assert torch.equal(reduce.all_reduce(x), total(me))
        return raised.value, seconds

    for error, seconds in outcomes[::2]:
        assert (type(error), error.rank) == (CaptureAborted, 1)
        assert ("no such layer" if fault == "raises" else "rank 1 did not reach") in str(error)
        assert seconds < SHORT + SLACK
    if fault == "raises":
        assert type(outcomes[1][0]) is KeyError
    if fault == "stalls":
        assert outcomes[1][0].rank == 1


@pytest.mark.parametrize(
    ("calls", "difference"),
    [
        ((8, 16, 32), r"entry 5, where rank 0 has nothing more and rank 2 has .*float32\[32\]"),
        ((16, 8), r"entry 3, where rank 0 has .*\[8\].* 'decode' and rank 2 has .*\[16\]"),
    ],
    ids=["extra", "reordered"],
)
def test_ranks_that_record_different_collectives_do_not_commit(run, calls, difference):

    @run(3)
    def _(me):
        reduce, x = communicator(me), part(me)
        with (
            pytest.raises(CaptureAborted, match=difference) as raised,
            session(me) as boot,
            boot.capture("decode"),
        ):
            for size in calls if me.rank == 2 else (8, 16):
                reduce.all_reduce(x[:size])
        assert (boot.state, raised.value.rank) == ("rolled_back", 2)


def test_a_channel_that_only_one_rank_opens_is_found_at_once(run):
    @run(2)
    def _(me):
        reduce = communicator(me)
        expected = "rank 0 is at the commit in 'boot' while rank 1 is at the opening of channel"
        with pytest.raises(CaptureAborted, match=expected) as raised, session(me):
            if me.rank == 1:
                reduce.all_reduce(part(me))
        assert raised.value.rank is None


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_fault_at_any_step_rolls_every_rank_back(run, culprit):
    @run(3)
    def _(me):
        reduce, x = communicator(me), part(me)
        steps = ["open", "capture.begin", "capture.end", "channel.export", "channel.import", "vote"]
        for step, skip in [(step, skip) for step in steps for skip in (0, 1)] + [("vote", 2)]:
            boot = session(me)
            expected = InjectedFault if me.rank == culprit else CaptureAborted
            with (
                inject(step, rank=culprit, skip=skip),
                pytest.raises(expected, match=f"injected at {step} on rank {culprit}"),
                boot,
            ):
                for name in ("target", "draft"):
                    with CaptureSession(name) as owner, owner.capture("decode"):
                        reduce.all_reduce(x)
            assert (boot.state, boot.resources) == ("rolled_back", []), (step, skip)
        with session(me, disposable=True):
            assert torch.equal(reduce.all_reduce(x), total(me))


@pytest.mark.parametrize("max_bytes", [1024, 0], ids=["kernel", "fallback"])
def test_peers_in_a_warm_up_learn_of_a_failure_before_their_deadline(run, max_bytes):
    @run(3, timeout=60)
    def errors(me):
        reduce, x = communicator(me, timeout=600, max_bytes=max_bytes), part(me)
        with pytest.raises((CaptureAborted, KeyError)) as raised, session(me, timeout=600) as boot:
            reduce.all_reduce(x)
            if me.rank == 1:
                synchronize(me)
                raise KeyError("in the warm-up")
            time.sleep(me.rank)  # a peer that is merely slow is waited for
            reduce.all_reduce(x)
        assert boot.state == "rolled_back"
        assert reduce.all_reduce(torch.full_like(x, me.rank)).eq(3).all()
        reduce.close()
        return raised.value

    for error in errors[::2]:
        assert (error.rank, "in the warm-up" in str(error)) == (1, True)


def test_a_rank_that_dies_in_the_warm_up_is_named_and_its_mapping_is_respected(run, tmp_path):
    @run(3, may_die=[2], leaks=True)
    def _(me):
        configure_logging(tmp_path)
        reduce, x = communicator(me, timeout=SHORT if me.device.type == "cpu" else 600), part(me)
        with pytest.raises(CaptureAborted) as raised, session(me, timeout=SHORT) as boot:
            reduce.all_reduce(x)
            synchronize(me)
            if me.rank == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            began = time.monotonic()
            reduce.all_reduce(x)
        assert time.monotonic() - began < SHORT + SLACK
        assert (raised.value.rank, boot.state) == (2, "broken")
        assert names(boot.resources) == ["all_reduce#0"]

    kept = [event for event in read_events(tmp_path, 0) if event["event"] == "resource.kept"]
    assert "rank 2 may still map it" in kept[0]["message"]


def test_a_rank_that_dies_before_its_memory_is_mapped_is_named(run, tmp_path):
    @run(2, may_die=[1], leaks=True)
    def _(me):
        def meet():
            if me.rank == 1:
                os._exit(1)
            deadline = time.monotonic() + 60
            while Path("/proc", (tmp_path / "pid").read_text()).exists():
                assert time.monotonic() < deadline
                time.sleep(0.02)

        if me.rank == 1:
            (tmp_path / "pid").write_text(str(os.getpid()))
        reduce = communicator(me)
        with (
            inject("channel.import", meet),
            pytest.raises(CaptureAborted) as raised,
            session(me, timeout=SHORT),
        ):
            reduce.warmup()
        assert raised.value.rank == 1


@pytest.mark.cuda
@pytest.mark.parametrize("is_alone", [False, True], ids=["with its peer", "in a stage of its own"])
def test_a_rank_whose_device_is_busy_hears_of_a_failure_before_it_is_idle(run, is_alone, tmp_path):
    @run(2)
    def _(me):
        configure_logging(tmp_path)
        own = group_of_its_own(me)
        stage = CaptureSession("stage", group=own) if is_alone else contextlib.nullcontext()
        with pytest.raises(KeyError if me.rank else CaptureAborted), session(me), stage:
            if me.rank == 1:
                raise KeyError
            torch.cuda._sleep(10**10)

    aborted, ended = (logged(tmp_path, f"session.{end}")[0] for end in ("aborted", "rolled_back"))
    assert aborted["culprit"] == 1 and ended["time"] - aborted["time"] > 1


@pytest.mark.cuda
def test_a_rank_whose_device_is_busy_does_not_disturb_those_who_wait_for_it(run):
    @run(2)
    def _(me):
        with session(me) as boot:
            if me.rank == 1:
                torch.cuda._sleep(10**10)
        assert boot.state == "committed"


def test_a_late_rank_reads_the_decision_made_without_it(run, tmp_path):
    @run(2)
    def _(me):
        reduce, x = communicator(me), part(me)
        with (
            inject("vote", lambda: wait_for(tmp_path / "decided"), rank=1),
            pytest.raises(CaptureAborted, match="rank 1 did not reach the commit"),
            session(me, timeout=SHORT) as boot,
        ):
            reduce.all_reduce(x)
        assert boot.state == ("rolled_back" if me.rank else "broken")
        (tmp_path / "decided").touch()
        boot.close()


def test_a_vote_at_the_edge_of_the_deadline_never_splits(run):
    @run(3)
    def states(me):
        seen = []
        for step in range(40):
            dist.barrier()
            boot = session(me, timeout=0.05)
            with contextlib.suppress(CaptureAborted), boot:
                time.sleep(0.04 + step * 0.0005 if me.rank == 2 else 0)
            seen.append(boot.state)
        return seen

    assert states[0] == states[1] == states[2]
    assert "rolled_back" in states[0]


def test_a_failure_outside_a_nested_session_reaches_the_peers_inside_it(run):
    @run(2)
    def _(me):
        with pytest.raises((CaptureAborted, KeyError), match="early"), session(me) as boot:
            if me.rank == 1:
                raise KeyError("early")
            for name in ("target", "draft"):  # catching it does not save the outer session
                with pytest.raises(CaptureAborted, match="early"), CaptureSession(name):
                    pass
        assert boot.state == "rolled_back"


def test_all_ranks_can_go_on_after_a_nested_failure(run):
    @run(2)
    def _(me):
        reduce, x = communicator(me), part(me)
        with session(me) as boot:
            for attempt in range(3):
                with (
                    contextlib.suppress(CaptureAborted, KeyError),
                    CaptureSession("draft") as draft,
                ):
                    with draft.capture("decode"):
                        y = reduce.all_reduce(x)
                    if attempt == me.rank:
                        raise KeyError
                assert draft.state == ("committed" if attempt == 2 else "rolled_back")
        draft.graphs["decode"].replay()
        assert torch.equal(y, total(me))
        boot.close()


def test_ranks_that_fail_at_different_depths_each_raise_their_own_error(run):
    @run(3)
    def errors(me):
        with pytest.raises((CaptureAborted, KeyError)) as raised, session(me) as boot:
            if me.rank == 0:
                time.sleep(0.3)
                raise KeyError("outer")
            with CaptureSession("inner"):
                if me.rank == 1:
                    raise KeyError("inner")
        assert boot.state == "rolled_back"
        with session(me) as again:
            pass
        assert again.state == "committed"
        return raised.value

    assert [errors[0].args, errors[1].args] == [("outer",), ("inner",)]
    assert errors[2].rank in (0, 1)


def test_subgroups_do_their_own_work_and_fail_with_the_whole_group(run):
    @run(4, timeout=90)
    def _(me):
        members = [[0, 1], [2, 3]]
        pair = [dist.new_group(ranks) for ranks in members][me.rank // 2]
        reduce, size = OneShotAllReduce(pair, device=me.device), 8 << (me.rank // 2)
        x = part(me, size)
        with session(me) as boot:
            with boot.capture("shared"):
                reduce.all_reduce(x)
            with CaptureSession("dcp", group=pair) as dcp, dcp.capture(f"size/{size}") as graph:
                y = reduce.all_reduce(x)
        graph.replay()
        assert torch.equal(y, total(me, size, ranks=members[me.rank // 2]))
        boot.close()

        for culprit in (1, 3):
            with pytest.raises((CaptureAborted, KeyError), match="early"), session(me, timeout=600):
                if me.rank == culprit:
                    raise KeyError("early")
                with CaptureSession("dcp", group=pair):
                    reduce.all_reduce(x)

        with (
            pytest.raises(CaptureAborted, match=r"rank 2 has .* rank 3 has"),
            session(me) as boot,
            boot.capture("shared"),
        ):
            reduce.all_reduce(x[: 4 if me.rank == 3 else size])


@pytest.mark.cpu
@pytest.mark.parametrize("is_store_stopped", [False, True])
def test_a_slow_subgroup_commits_while_the_others_wait(run, is_store_stopped):
    @run(3)
    def _(me):
        pair, host = dist.new_group([1, 2]), pid_of_the_stores_host(me)
        with session(me) as boot:
            if me.rank:
                with CaptureSession("pair", group=pair):
                    time.sleep(me.rank - 1)
                    if me.rank == 2 and is_store_stopped:
                        with stopped(host):
                            time.sleep(STORE_TIMEOUT + 1.5)
        assert boot.state == "committed"


@pytest.mark.cpu
def test_a_late_rank_does_not_blame_the_subgroup_that_has_left_without_it(run, tmp_path):
    @run(3)
    def _(me):
        pair, reduce, x = dist.new_group([1, 2]), communicator(me, timeout=1), part(me)
        with pytest.raises(CaptureAborted) as raised, session(me, timeout=SHORT):
            reduce.all_reduce(x)
            if me.rank == 1:
                wait_for(tmp_path / "2")
            else:
                reduce.all_reduce(reduce.all_reduce(x))
            with CaptureSession("pair", group=pair):
                pass
        (tmp_path / str(me.rank)).touch()
        assert raised.value.rank == 1
        dist.barrier()
        shutdown()


@pytest.mark.cpu
def test_a_rank_that_is_slow_to_end_the_probe_is_named(run, tmp_path):
    @run(2)
    def _(me):
        unmap = SymmetricBuffer._unmap
        if me.rank == 1:
            SymmetricBuffer._unmap = lambda *args: (wait_for(tmp_path / "given up"), unmap(*args))
        with pytest.raises(CaptureAborted) as raised, session(me, timeout=SHORT):
            communicator(me)
        (tmp_path / "given up").touch()
        assert raised.value.rank == 1
        dist.barrier()
        shutdown()


def test_a_provisional_session_closed_on_one_rank_stops_the_commit(run):
    @run(2)
    def _(me):
        with pytest.raises(CaptureAborted, match="rank 1 has the closing of"), session(me):
            with CaptureSession("target") as target:
                pass
            if me.rank == 1:
                target.close()


def test_checkpoints_across_ranks(run):
    @run(2)
    def _(me):
        reduce, x = communicator(me), part(me)
        with session(me) as boot:
            mark = boot.checkpoint()
            reduce.all_reduce(x)
            boot.rollback(mark)
            assert boot.resources == []
            reduce.warmup()
            mark = boot.checkpoint()
            if me.rank == 1:  # no channel since the checkpoint, so one rank may retry alone
                with boot.capture("decode"):
                    reduce.all_reduce(x[:8])
                boot.rollback(mark)
            with boot.capture("decode") as graph:
                y = reduce.all_reduce(x)
        graph.replay()
        assert torch.equal(y, total(me))
        boot.close()

        with pytest.raises(CaptureAborted, match="rank 1 is at the rollback"), session(me) as boot:
            mark = boot.checkpoint()
            reduce.all_reduce(x)
            if me.rank == 1:
                boot.rollback(mark)


@pytest.mark.cpu
@pytest.mark.parametrize("fails", [False, True])
def test_the_rank_that_hosts_the_store_may_exit_as_soon_as_it_is_done(run, fails):
    @run(3, may_die=[0])
    def outcomes(me):
        try:
            with session(me) as boot:
                if me.rank == 0 and fails:
                    raise KeyError("its last words")
                time.sleep(0.2 * me.rank)
        except CaptureAborted as error:
            return str(error)
        finally:
            if me.rank == 0:
                os._exit(0)
        return boot.state

    assert all(("its last words" if fails else "committed") in each for each in outcomes[1:])


@pytest.mark.cpu
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_store_is_an_error_and_no_hang(run, number, tmp_path):
    @run(2, may_die=[0], timeout=60)
    def _(me):
        host = pid_of_the_stores_host(me)
        if me.rank == 0:
            wait_for(tmp_path / "never")
        os.kill(host, number)
        with pytest.raises(CaptureAborted, match="store does not answer"), session(me, timeout=1):
            pass
        os.kill(host, signal.SIGKILL) if number == signal.SIGSTOP else None


@pytest.mark.cpu
def test_a_frozen_store_is_not_waited_for_once_for_each_channel(run, tmp_path):
    @run(2)
    def _(me):
        reduce, host = communicator(me), pid_of_the_stores_host(me)
        with session(me, timeout=SHORT) as boot:
            for number in range(10):
                with CaptureSession(str(number)):
                    reduce.warmup()
        dist.barrier()
        if me.rank == 1:
            began = time.monotonic()
            with stopped(host), pytest.raises(GraphlifeError, match="store"):
                boot.close()
            assert time.monotonic() - began < STORE_TIMEOUT + SLACK
            (tmp_path / "thawed").touch()
        wait_for(tmp_path / "thawed")
        boot.close()


@pytest.mark.cpu
def test_transactions_leave_no_keys_in_the_store(run):
    @run(3)
    def _(me):
        reduce, store = communicator(me), me.group.get_group_store()
        dist.barrier()
        before = store.num_keys()
        dist.barrier()
        for number in range(20):
            with contextlib.suppress(CaptureAborted, KeyError), session(me) as boot:
                reduce.all_reduce(part(me))
                if number % 4 == me.rank:
                    raise KeyError
            boot.close()
        dist.barrier()
        assert store.num_keys() == before


@pytest.mark.cpu
def test_a_file_store_serves_as_well(run, tmp_path):
    @run(2)
    def _(me):
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=me.rank, world_size=2)
        reduce = OneShotAllReduce(dist.group.WORLD, device="cpu")
        with CaptureSession("boot", group=dist.group.WORLD, device="cpu") as boot:
            assert torch.equal(reduce.all_reduce(part(me)), total(me))
        boot.close()


def test_close_waits_for_a_slow_peer_only_until_the_deadline_and_can_be_retried(run, tmp_path):
    @run(2)
    def _(me):
        reduce = communicator(me)
        with session(me, timeout=SHORT) as boot:
            reduce.warmup()
        if me.rank == 0:
            with pytest.raises(GraphlifeError, match="rank 1 may still map it"):
                boot.close()
            assert (boot.state, names(boot.resources)) == ("broken", ["all_reduce#0"])
            (tmp_path / "gave up").touch()
        wait_for(tmp_path / "gave up")
        boot.close()
        assert boot.state == "closed"
