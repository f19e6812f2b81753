"""The adapter on b12x's real pools. Its kernels run only in the CUDA variants, with 1.1.0."""

import functools
import gc
import importlib.util
import itertools
import logging
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import graphlife
from graphlife import CaptureAborted, CaptureSession, GraphlifeError
from graphlife.cli.doctor import engines
from tests.support.helpers import SHORT, SLACK, backend_for, examples, refused, session, wait_for

if not importlib.util.find_spec("b12x"):
    pytest.skip("needs b12x: run `make test-b12x`", allow_module_level=True)

from b12x.comm.pcie import pcie_dcp_a2a, pcie_oneshot

import graphlife_b12x
from tests.support.b12x_channels import RELEASE, TAKES_PLANS, Rig, accept_gloo, fails

BRIEF = 0.5


def channels(holder=None):
    resources = holder.resources if holder else graphlife.live_resources()
    return [resource.name for resource in resources if resource.kind == "channel"]


def assert_in_step(me):
    """No rank has left a collective behind for the next one to pair with."""
    ranks = torch.tensor([me.rank + 1.0], device=me.device)
    dist.all_reduce(ranks)
    assert ranks.item() == sum(range(1, me.world_size + 1))


def test_the_doctor_finds_every_hook_point():
    assert ("ok", f"b12x {RELEASE}: 11 of 11 hook points found", "") in engines.installed()


def test_owners_commit_roll_back_and_close_on_channels_of_their_own(run, device):
    if device == "cuda" and RELEASE != "1.1.0":
        pytest.skip("only b12x 1.1.0 has kernels for any GPU")
    patience = 1500 if device == "cuda" else 60  # b12x compiles its kernels at first use

    @run(2, backend=backend_for(device), timeout=patience)
    def names(me):
        rig = Rig(me, timeout=patience)
        rig.check(rig.step())
        eager = channels()
        with session(me, timeout=patience) as boot:
            with CaptureSession("target") as target:
                replay_target, of_target = rig.capture(target), rig.reduce.warmup()
            with CaptureSession("draft") as draft:
                replay_draft = rig.capture(draft)
                assert rig.reduce.warmup() is not of_target
        names = channels()
        assert [len(channels(owner)) for owner in (boot, target, draft)] == [4, 2, 2]

        with session(me, "profile", disposable=True) as profile:
            rig.capture(profile)()
        with fails(me, 1, "no memory"), session(me, "again") as again:
            rig.capture(again)
            if me.rank == 1:
                raise RuntimeError("no memory")
        assert profile.state == again.state == "rolled_back" and channels() == names

        replay_target()
        target.close()
        replay_draft()
        boot.close()
        assert channels() == eager
        rig.check(rig.step())
        assert channels() == eager
        rig.close()
        return names

    assert names[0] == names[1]
    owners = ("eager#0", "target#1", "draft#2")
    assert names[0] == [f"b12x {p}/{o}" for o in owners for p in ("all_reduce#0", "dcp#1")]


@pytest.mark.cpu
def test_owners_of_one_name_end_in_any_order_and_free_only_their_own(run):
    @run(2)
    def _(me):
        rig = Rig(me)
        for order in [(0, 1, 2), (1, 2, 0)]:
            owners, replays = [], {}
            for number in range(3):
                with session(me) as owner:
                    replays[number] = rig.capture(owner)
                owners.append(owner)
            assert len(set(channels())) == 6
            for number in order:
                owners[number].close()
                del replays[number]
                assert len(rig.runtime.exports) == len(rig.runtime.imports) == 2 * len(replays)
                for replay in replays.values():
                    replay()
        rig.close()


@pytest.mark.cpu
def test_nested_twins_checkpoints_and_a_recapture(run):
    @run(2)
    def _(me):
        rig = Rig(me)
        with session(me) as boot:
            mark = boot.checkpoint()
            rig.capture(boot)
            boot.rollback(mark)
            rig.assert_all_is_free()
            replays = [rig.capture(boot)]
            for _ in range(2):
                with CaptureSession("twin") as twin:
                    replays.append(rig.capture(twin))
            with fails(me, 0, "optional"), CaptureSession("twin") as third:
                rig.capture(third)
                if me.rank == 0:
                    raise RuntimeError("optional")
            rig.check(rig.step())
        assert len(set(channels(boot))) == len(rig.runtime.exports) == 6
        for replay in replays:
            replay()

        with session(me) as new:
            replay = rig.capture(new)
            boot.close()
        replay()
        native = weakref.ref(rig.made[-1].channel)
        new.close()
        rig.made.clear()
        gc.collect()
        assert native() is None
        rig.close()


@pytest.mark.cpu
def test_a_failure_at_any_point_on_any_rank_rolls_both_pools_back_after_the_graphs(run):
    @run(2)
    def names(me):
        rig = Rig(me)
        x = torch.ones(8)
        for culprit, point in itertools.product(range(2), range(6)):
            began = time.monotonic()
            with fails(me, culprit, "struck"), session(me) as boot:
                steps = [
                    rig.reduce.warmup,
                    rig.exchange.warmup,
                    lambda: rig.sum(x),
                    lambda boot=boot: rig.capture(boot),
                    rig.step,
                    lambda: None,
                ]
                for number, step in enumerate(steps):
                    if (me.rank, number) == (culprit, point):
                        raise RuntimeError("struck")
                    step()
            assert boot.state == "rolled_back" and time.monotonic() - began < SHORT
            rig.assert_all_is_free()
            assert_in_step(me)
        assert len(rig.made) == 18 and not rig.runtime.graphs_at_unmap
        with session(me) as boot:
            rig.capture(boot)()
        names = channels()
        boot.close()
        rig.close()
        return names

    assert names[0] == names[1]


@pytest.mark.cpu
def test_a_failure_further_out_reaches_a_subgroup_and_its_release(run, tmp_path):
    @run(4)
    def _(me):
        pair, _ = dist.new_subgroups(2)
        rig = Rig(me, dcp_group=pair)
        with session(me) as kept:
            replay = rig.capture(kept)
        with fails(me, 3, "outside"), session(me) as boot:
            rig.capture(boot)
            if me.rank == 3:
                wait_for(tmp_path / "first-pair-has-a-channel")
                raise RuntimeError("outside")
            with CaptureSession("draft") as draft:
                rig.exchange.warmup()
                (tmp_path / "first-pair-has-a-channel").touch()
                rig.capture(draft)
        assert boot.state == "rolled_back" and len(rig.runtime.exports) == 2
        replay()
        with CaptureSession("unrelated", device=me.device):
            kept.close()
        rig.close()


@pytest.mark.cpu
def test_a_failed_opening_is_undone_on_all_ranks_and_can_be_repeated(run):
    @run(2)
    def _(me):
        rig = Rig(me)
        texts = {"malloc": "malloc broke", "map": "failed to open", "factory": "factory broke"}
        for failure, text in texts.items():
            count = 1 if failure == "factory" else me.rank  # b12x tells all ranks of the others
            rig.runtime.failures[failure] = count
            with pytest.raises(RuntimeError, match=text) as caught:
                rig.reduce.warmup()
            if me.rank == 1:
                assert "eager#" in caught.value.__notes__[0]
            rig.assert_all_is_free()

            with session(me) as boot:
                rig.reduce.warmup()
                rig.runtime.failures[failure] = count
                with pytest.raises(RuntimeError, match=text):
                    rig.exchange.warmup()
                assert len(channels()) == len(rig.runtime.exports) == 1
                rig.capture(boot)()
            boot.close()
        rig.close()


@pytest.mark.cpu
def test_a_factory_that_fails_on_one_rank_costs_a_timeout_and_its_channel(run):
    @run(2, leaks=True)
    def _(me):
        rig = Rig(me, timeout=BRIEF)
        rig.runtime.failures["factory"] = me.rank
        began = time.monotonic()
        with fails(me, 1, "factory broke"):
            rig.reduce.warmup()
        state = ("open", "empty")[me.rank]
        with pytest.raises(GraphlifeError, match=f"eager#0, {state}.*rank {1 - me.rank} did not"):
            rig.reduce.close()
        assert time.monotonic() - began < 2 * BRIEF + SLACK
        assert len(channels()) == 1 and len(rig.runtime.exports) == 1 - me.rank
        assert_in_step(me)


@pytest.mark.cpu
def test_an_opening_that_failed_everywhere_is_released_without_b12x(run):
    @run(2)
    def _(me):
        def broken(group):
            raise RuntimeError("the exchange broke")

        rig = Rig(me)
        pcie_oneshot._object_broadcast_device = broken
        with pytest.raises(RuntimeError, match="exchange"), session(me) as boot:
            rig.reduce.warmup()
        assert boot.state == "rolled_back"
        rig.close()


@pytest.mark.cpu
def test_an_opening_that_b12x_cannot_undo_stays_in_the_ledger_with_its_ticket(run):
    @run(2)
    def _(me):
        rig = Rig(me)
        rig.runtime.failures.update({"map": 1} if me.rank else {"unmap": 2})
        with pytest.raises(RuntimeError, match="unmap broke") as caught, session(me) as boot:
            rig.reduce.warmup()
        assert "not fully released" in "".join(caught.value.__notes__)
        assert boot.state == "rolled_back"  # at the second attempt, that of the outer session
        rig.assert_all_is_free()

        rig.runtime.failures.update({"map": 1} if me.rank else {"unmap": 2})
        with pytest.raises(RuntimeError, match="unmap broke"):
            rig.reduce.warmup()
        assert len(channels()) == len(rig.runtime.exports) == 1
        rig.close()


@pytest.mark.cpu
def test_a_failed_release_stays_in_the_ledger_until_a_close_succeeds(run):
    @run(2)
    def _(me):
        rig = Rig(me)
        for failure, kept in (("unmap", 1), ("free", me.rank)):
            with session(me) as boot:
                rig.capture(boot)
            rig.runtime.failures[failure] = me.rank
            with pytest.raises(GraphlifeError, match=f"b12x dcp#1/boot.*{failure} broke"):
                boot.close()
            assert boot.state == "broken" and len(channels(boot)) == 1
            assert len(rig.runtime.exports) == kept
            with refused("holds 'b12x dcp#1/boot#.'. Close that first"):
                rig.exchange.close()
            boot.close()
            assert boot.state == "closed"
            rig.assert_all_is_free()

        rig.step()
        rig.runtime.failures["unmap"] = me.rank
        with pytest.raises(GraphlifeError, match=r"b12x dcp#1/eager.*unmap broke"):
            rig.exchange.close()
        rig.close()


@pytest.mark.cpu
def test_a_rank_that_is_late_for_a_release_holds_nobody_and_catches_up(run, tmp_path):
    @run(2)
    def _(me):
        rig = Rig(me, timeout=BRIEF)
        with session(me) as boot:
            rig.reduce.warmup()
        if me.rank == 1:
            for _ in range(3):
                began = time.monotonic()
                with pytest.raises(GraphlifeError, match="rank 0 did not reach"):
                    boot.close()
                assert time.monotonic() - began < BRIEF + SLACK
            assert boot.state == "broken" and len(rig.runtime.exports) == 1
            (tmp_path / "gave-up").touch()
        wait_for(tmp_path / "gave-up")
        assert_in_step(me)
        boot.close()
        rig.close()


@pytest.mark.cpu
def test_ranks_that_differ_never_meet_in_b12x(run):
    @run(2)
    def _(me):
        rig = Rig(me, timeout=BRIEF)
        pools = [rig.reduce, rig.exchange]
        with pytest.raises(CaptureAborted, match=r"all_reduce#0.* while .*dcp#1"), session(me):
            pools[me.rank].warmup()
        assert not rig.made
        with pytest.raises(CaptureAborted, match=r"\[8\].* while .*\[16\]"), session(me):
            rig.sum(torch.ones(8 << me.rank))

        owners = [session(me), session(me)]
        for owner in owners:
            with owner:
                rig.reduce.warmup()
        with pytest.raises(GraphlifeError, match=f"rank {1 - me.rank} did not reach"):
            owners[me.rank].close()
        assert len(rig.runtime.imports) == 2
        assert_in_step(me)
        for owner in owners:
            owner.close()
        rig.close()


@pytest.mark.cpu
def test_a_dead_peer_costs_a_timeout_and_its_channel(run):
    @run(2, leaks=True, may_die=[1])
    def kept(me):
        rig = Rig(me, timeout=BRIEF)
        with session(me) as boot:
            rig.reduce.warmup()
        assert_in_step(me)
        if me.rank == 1:
            os._exit(0)
        with pytest.raises(GraphlifeError, match="rank 1 did not reach"):
            boot.close()
        return str(boot.state), channels(), len(rig.runtime.exports)

    assert kept[0] == ("broken", ["b12x all_reduce#0/boot#0"], 1)


@pytest.mark.cpu
def test_shutdown_releases_owned_and_eager_channels(run):
    @run(2)
    def _(me):
        rig = Rig(me)
        rig.step()
        with session(me) as boot:
            rig.capture(boot)
        assert len(rig.runtime.exports) == 4
        graphlife.shutdown(destroy_groups=False)
        for pool in (rig.reduce, rig.exchange):
            with refused("is closed. Make a new"):
                pool.warmup()
        rig.close()


@pytest.mark.cpu
@pytest.mark.parametrize(("world", "lacking"), [(1, 2), (3, 2), (6, 1)])
def test_a_world_size_that_a_pool_lacks_falls_back_with_one_line(run, world, lacking):
    @run(world)
    def _(me):
        lines = []
        handler = logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("graphlife").addHandler(handler)
        rig = Rig(me)
        assert rig.exchange.warmup() is None
        with session(me) as boot:
            replay = rig.capture(boot)
        replay()
        assert len(rig.made) == 2 - lacking and len(lines) == lacking
        assert lines[-1].startswith(f"[rank {me.rank}] 'b12x dcp#1' skips b12x")
        assert f"b12x {RELEASE}" in lines[-1] and lines[-1].endswith(f"not {world}.")
        boot.close()
        rig.close()


@pytest.mark.cpu
def test_bad_options_are_refused_before_anything_is_allocated(run):
    @run(2)
    def _(me):
        fine = {"device": me.device, "channel_factory": print}
        shape = {"max_tokens": 4, "num_heads": 4, "head_dim": 16, **fine}
        if not TAKES_PLANS:
            with refused("refuses the group of its all_reduce pool: .*gloo. Pass an NCCL group"):
                graphlife_b12x.AllReduce(me.group, **fine)
        accept_gloo()
        for options, text in [
            ({"size": 1}, "does not take size. Pass only .*max_size"),
            ({"single_channel": False}, "does not take single_channel"),
            ({"max_size": -1}, "refuses the options of its all_reduce pool: max_size"),
            ({"max_size": "big"}, "refuses the options"),
            ({"channel_factory": None}, "Pass a CUDA device"),
            ({"timeout": 0}, "timeout of .*b12x all_reduce"),
            ({"timeout": None}, "timeout of b12x all_reduce is None"),
            ({"device": "meta"}, "b12x all_reduce"),
        ]:
            with refused(text):
                graphlife_b12x.AllReduce(me.group, **fine | options)
        with refused("the group of b12x all_reduce is None"):
            graphlife_b12x.AllReduce(None, **fine)
        with refused("dcp pool: total_heads"):
            graphlife_b12x.DcpExchange(me.group, **shape | {"num_heads": 3})
        with refused("does not take total_heads. Pass .*num_heads"):
            graphlife_b12x.DcpExchange(me.group, total_heads=8, **shape)
        with fails(me, 1, "max_size", graphlife.UsageError):
            graphlife_b12x.AllReduce(me.group, max_size=16 - 32 * me.rank, **fine)
        with pytest.raises(CaptureAborted, match=r"max_size.: 16.* while .*max_size.: 32"):
            graphlife_b12x.AllReduce(me.group, max_size=16 << me.rank, **fine)
        assert not pcie_oneshot._ABANDONED_PCIE_RUNTIME_QUARANTINE


@pytest.mark.cpu
def test_a_release_that_lacks_a_hook_point_is_named_on_all_ranks(run):
    @run(2)
    def _(me):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda name: None)
            with pytest.raises(GraphlifeError, match="b12x is not installed"):
                Rig(me)
        for subject, name in [
            (pcie_oneshot, "_object_broadcast_device"),
            (pcie_oneshot.PCIeOneshotAllReducePool, "for_stream"),
            (pcie_dcp_a2a.PCIeDCPA2A, "lse_reduce_scatter"),
            (pcie_dcp_a2a, "SUPPORTED_WORLD_SIZES"),
        ]:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(graphlife_b12x.releases, "installed", lambda: "9.0")
                if me.rank == 1:
                    patch.delattr(subject, name)
                with fails(me, 1, rf"b12x 9.0 \(untested\) lacks[\s\S]*{name} is missing"):
                    Rig(me)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(graphlife_b12x.releases, "installed", lambda: f"9.{me.rank}")
            with pytest.raises(CaptureAborted, match=r"b12x 9\.0.* while .*b12x 9\.1"):
                Rig(me)


@pytest.mark.cuda
@pytest.mark.skipif(RELEASE != "1.1.0", reason="it is written for b12x 1.1.0")
def test_the_manuals_first_example(run):
    @run(2, backend="nccl", timeout=1500)
    def _(me):
        (pcie_oneshot, pcie_dcp_a2a)[me.rank]._load_extension()
        dist.barrier()  # one build may take minutes longer than the other
        ones = functools.partial(torch.ones, device=me.device, dtype=torch.float16)
        names = {"x": ones(8, 512), "out": ones(8, 32, 512), "lse": ones(8, 32).float()}
        names |= {"tp_group": me.group, "dcp_group": me.group}
        boot, closing = examples("docs/b12x.md")[0].rsplit("\n\n", 1)
        exec(boot, names)
        names["target"].graphs["decode/8"].replay()
        assert torch.equal(names["hidden"], 2 * ones(8, 512))
        assert torch.equal(names["merged"], ones(8, 16, 512))
        exec(closing, names)


@pytest.mark.cpu
def test_the_manuals_wrapper_survives_a_rank_that_fails_before_and_after_opening(run):
    @run(2)
    def _(me):
        exec(examples("docs/b12x.md")[1], manual := {})
        done = []

        class Communicator:
            def open(self):
                dist.barrier()
                done.append("open")

            def close(self):
                dist.barrier()
                done.append("close")

        for is_early in (True, False):
            with fails(me, 1, "struck"), session(me):
                if me.rank == 0 or not is_early:
                    manual["open_for_owner"](Communicator(), "ring#0", me.group)
                if me.rank == 1:
                    raise RuntimeError("struck")
        assert done == ["open", "close"]


def test_the_public_names():
    assert graphlife_b12x.__all__ == ["AllReduce", "DcpExchange"]
