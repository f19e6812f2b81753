"""One rank's graphs against their eager steps: what is found, what is not, and what it costs."""

import collections
import itertools
import re
from types import SimpleNamespace

import pytest
import torch

from graphlife import StaleGraph, Workspace
from tests.support.helpers import python, session
from tests.support.runners import is_capturing, logged, rows, running


def test_checks_come_first_and_then_at_growing_intervals(run, tmp_path):
    @run()
    def _(me):
        x, events, eager = rows(me), logged(me, tmp_path), []
        with running(me, lambda x: eager.append(1) or x + 1, x, sizes=(4, 8)) as decode:
            eager.clear()
            for _ in range(600):
                decode(8)
            decode(4)
            for _ in range(3):
                decode(3)
            decode.check()
            for n in (8, 8, 4, 4):
                decode(n)
        assert [(e["graph"], e["replay"], e["reason"]) for e in events("graph.checked")] == [
            ("decode/8", 1, "the first replay"),
            *(("decode/8", replay, "the schedule") for replay in (9, 73, 585)),
            ("decode/4", 1, "the first replay"),
            ("decode/4", 2, "more padding than before"),
            ("decode/8", 601, "a call of check()"),
            ("decode/4", 5, "a call of check()"),
        ]
        assert len(eager) == 9  # the padded check also runs the real rows alone


def test_a_checked_step_happens_once(run):
    @run()
    def _(me):
        def serve(check):
            torch.manual_seed(0)
            x, total = rows(me), torch.zeros(4, device=me.device)
            constant = torch.ones(1, 4, device=me.device).expand(8, 4)

            def step(x, constant):
                total.add_(1)
                return x.add_(constant) * total + torch.rand_like(x)

            options = {"sizes": (4, 8), "state": total, "options": {"check": check}}
            with running(me, step, x, constant, **options) as decode:
                results = [decode(n).clone() for n in (8, 3, 4, 1, 8) * 4]
                assert decode.sizes == (4, 8)
            return [*results, x, total, torch.rand_like(x), torch.rand(1)]

        assert all(map(torch.equal, serve("on"), serve("off")))


def frozen_branch(me, box):
    box.is_long = False
    return (lambda x: x.exp() if box.is_long else x + 1), {"is_long": True}


def frozen_number(me, box):
    box.factor = 3
    return (lambda x: x * box.factor), {"factor": 5}


def rebound_metadata(me, box):
    box.lens = torch.ones(4, device=me.device)
    return (lambda x: x * box.lens), {"lens": box.lens + 1}


@pytest.mark.parametrize(
    ("fault", "explanation"),
    [
        (frozen_branch, r"lacks .*exp.* \(1x\), and has in excess .*add"),
        (frozen_number, r"seems to pass \w+ to .*(mul|Mul)"),
        (rebound_metadata, r"step uses 'lens', float32\[4\] at \w+, where the graph uses float32"),
    ],
)
def test_a_wrong_graph_is_retired_at_its_first_replay_and_explained(
    run, tmp_path, fault, explanation
):
    @run()
    def _(me):
        x, box, events = rows(me), SimpleNamespace(), logged(me, tmp_path)
        count = torch.zeros(1, device=me.device)
        compute, change = fault(me, box)

        def step(x):
            count.add_(1)
            return compute(x)

        with session(me) as boot:
            decode = boot.runner("decode", step, x, sizes=(4,), state=[count])
        vars(box).update(change)
        change.clear()
        for n in (3, 4, 2):
            assert torch.equal(decode(n), compute(x[:n])) and decode.sizes == ()
        assert count == 3
        with pytest.raises(StaleGraph, match="differs from its eager step"):
            boot.graphs["decode/4"].replay()
        boot.close()
        (event,) = events("graph.diverged")
        assert (event["graph"], event["replay"], event["level"]) == ("decode/4", 1, "warning")
        assert re.search(explanation, event["explanation"]), event["explanation"]

    verdict = python("-m", "graphlife", "report", tmp_path, status=1).stdout.splitlines()[0]
    assert "graph 'decode/4' of 'boot' differs" in verdict and re.search(explanation, verdict)


def test_a_graph_that_is_wrong_only_in_its_state_is_found(run, tmp_path):
    @run()
    def _(me):
        x, total, box = rows(me), torch.zeros(2, device=me.device), SimpleNamespace(by=1)
        events = logged(me, tmp_path)
        with running(me, lambda x: (total[1:].add_(box.by), -x)[1], x, state=[total]) as decode:
            box.by = 2
            decode()
        assert total.tolist() == [0, 2]
        assert "inputs and state is 1 at [1], not 2" in events("graph.diverged")[0]["message"]


def test_the_other_sizes_are_checked_again_when_one_is_retired(run):
    @run()
    def _(me):
        x, box = rows(me), SimpleNamespace(by=1)
        with running(me, lambda x: x + box.by, x, sizes=(2, 4)) as decode:
            decode(2)
            box.by = 2
            assert torch.equal(decode(4), x[:4] + 2) and decode.sizes == (2,)
            assert torch.equal(decode(2), x[:2] + 2) and decode.sizes == ()


def test_strict_checks_raise_and_the_step_has_not_happened(run):
    @run()
    def _(me):
        x, box = rows(me), SimpleNamespace(by=1)
        with running(me, lambda x: x.add_(box.by), x, options={"check": "strict"}) as decode:
            box.by = 2
            for _ in range(2):
                with pytest.raises(StaleGraph, match="differs from its eager step"):
                    decode()
            assert torch.equal(x, rows(me)) and decode.sizes == ()


def test_a_dropped_tensor_has_the_very_next_replay_checked(run, tmp_path):
    @run()
    def _(me):
        x, events = rows(me), logged(me, tmp_path)
        box = SimpleNamespace(table=x[0] * 2, weight=x[0] * 3)
        with running(me, lambda x: x * box.table * box.weight, x) as decode:
            for _ in range(3):
                decode()
            box.table = box.table.clone()  # as a cache makes it again
            for _ in range(12):
                assert torch.equal(decode(), x * 6) and decode.sizes == (8,)
            box.weight = box.weight + 1
            assert torch.equal(decode(), x * 8) and decode.sizes == ()
        assert [event["replay"] for event in events("graph.checked")] == [1, *range(4, 12)]


def test_metadata_that_is_made_anew_for_each_step_is_found_though_it_is_equal_at_first(run):
    @run()
    def _(me):
        x = rows(me)
        box = SimpleNamespace(lens=torch.ones_like(x[0]))
        with running(me, lambda x: x * box.lens, x) as decode:
            for length in (1, 1, 1, 2, 3):
                box.lens = torch.full_like(x[0], length)
                assert torch.equal(decode(), x * length)


def test_a_wake_up_has_the_next_replay_checked(run):
    @run()
    def _(me):
        x, box = rows(me), SimpleNamespace(by=1)
        with session(me) as boot, session(me, "target") as target:
            decode = target.runner("decode", lambda x: x + box.by, x)
        decode()
        boot.suspend()
        box.by = 2
        boot.resume()
        assert torch.equal(decode(), x + 2)
        boot.close()


PADDED = {
    "a shared scale": (lambda x, live: x / x.abs().amax(), True),
    "a mean of all rows": (lambda x, live: x - x.mean(0), True),
    "NaN in padded rows": (lambda x, live: x * (live / live).amax(), True),
    "a sum of all rows": (lambda x, live: (x, x.sum()), True),
    "NaN that stays in its row": (lambda x, live: x * live / live, False),
    "a mean of the live rows": (lambda x, live: x - (x * live).sum(0) / live.sum(), False),
}


@pytest.mark.parametrize("case", PADDED)
def test_real_rows_must_not_depend_on_padded_ones(run, case):
    @run()
    def _(me):
        (step, is_wrong), x, live = PADDED[case], rows(me), torch.ones(8, 1, device=me.device)
        with running(me, step, x, live, sizes=(8,)) as decode:
            decode(8)
            live[5:] = 0
            torch.testing.assert_close(decode(5), step(x[:5], live[:5]))
            assert decode.sizes == (() if is_wrong else (8,))
        assert torch.equal(x, rows(me)) and live.sum() == 5


@pytest.mark.parametrize("where", ["closure", "state", "later"])
def test_nan_from_padded_rows_is_found_wherever_it_comes_from(run, where):
    @run()
    def _(me):
        x, h, live = rows(me), rows(me), torch.ones(8, 1, device=me.device)

        def step(x, h):
            scaled = x * (live / live)[: len(x)].amax()
            return (h + 0, h.copy_(scaled))[0] if where == "state" else scaled

        with running(me, step, x, h, sizes=(8,)) as decode:
            if where == "later":
                decode(7)
            live[5:] = 0
            assert all(torch.equal(decode(5), x[:5]) for _ in range(3))


def test_a_check_runs_only_the_batch_that_the_caller_has_written(run):
    @run()
    def _(me):
        cache, lens = torch.zeros(16, device=me.device), torch.zeros(8, device=me.device).long()

        def step(lens):
            slots = torch.where(lens > 0, lens.cumsum(0), 15)
            cache.index_fill_(0, slots, 1)
            return slots, torch.stack([lens, lens]), torch.rand(len(lens), device=lens.device)

        with running(me, step, lens, sizes=(8,)) as decode:
            lens[:3] = 1
            decode(3)
            assert cache.nonzero().flatten().tolist() == [1, 2, 3, 15] and decode.sizes == (8,)


def test_atomics_raise_no_alarm_and_hide_no_fault(run, tmp_path):
    """The CPU has none, so there a ticket that is no declared state shuffles the sum."""

    @run()
    def _(me):
        x, events = torch.randn(8, 1 << 14, device=me.device), logged(me, tmp_path)
        box, ticket = SimpleNamespace(factor=1.0), torch.zeros((), dtype=torch.long)
        places = torch.arange(1 << 14, device=me.device)

        def step(x):
            if not x.is_cuda:
                x = x[:, (places + 16 * ticket.add_(37)) % len(places)]
            sums = x.new_zeros(8, 16).index_add_(1, places % 16, x) * box.factor
            return sums, sums.argmax(1)

        with running(me, step, x) as decode:
            for _ in range(30):
                decode.check()
                decode()
            assert decode.sizes == (8,) and events("graph.checked")[-1]["noise"] > 0
            box.factor = 1.01
            decode.check()
            decode()
            assert decode.sizes == ()


def test_a_counter_on_the_host_is_a_fault_and_not_noise(run, tmp_path):
    @run()
    def _(me):
        x, steps, events = rows(me), itertools.count(100_000), logged(me, tmp_path)
        with running(me, lambda x: x + next(steps), x) as decode:
            assert decode()[0, 0] + 1 == decode()[0, 0]
        assert "frozen a value from the host" in events("graph.diverged")[0]["message"]


def test_a_step_with_undeclared_state_is_checked_no_more_and_says_why(run, tmp_path):
    @run()
    def _(me):
        x, count, events = rows(me), torch.zeros(1, device=me.device), logged(me, tmp_path)
        with running(me, lambda x: x * count.add_(1), x) as decode:
            decode()
            count.zero_()
            for _ in range(20):
                decode()
            assert count == 20 and decode.sizes == (8,)
        (event,) = events("check.skipped")
        assert "name that as state" in event["message"]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyError])
def test_an_eager_run_that_fails_leaves_the_state_right(run, tmp_path, error):
    @run()
    def _(me):
        x, failing, events = rows(me), [], logged(me, tmp_path)

        def step(x):
            x.add_(1)
            if failing:
                raise error("planted")
            return x * 2

        with running(me, step, x) as decode:
            failing.append(True)
            if error is KeyError:
                with pytest.raises(KeyError, match="planted"):
                    decode()
                assert torch.equal(x, rows(me))
            assert torch.equal(decode(), (rows(me) + 1) * 2) and decode.sizes == (8,)
        assert len(events("check.skipped")) == (error is not KeyError)


def test_a_workspace_and_a_compiled_step_are_healthy(run, tmp_path):
    @run()
    def _(me):
        x, events, scratch = rows(me), logged(me, tmp_path), Workspace("w", device=me.device)
        double = torch.compile(lambda x: x * 2, backend="aot_eager", dynamic=False)

        def step(x):
            return scratch.get(x.shape, x.dtype).copy_(double(x)) + 1

        with running(me, step, x, sizes=(2, 8)) as decode:
            assert all(torch.equal(decode(n), x[:n] * 2 + 1) for n in (8, 2, 1, 5))
        scratch.close()
        assert len(events("graph.checked")) == 4

    assert (
        "2 graphs equalled the eager step" in python("-m", "graphlife", "report", tmp_path).stdout
    )


def test_with_the_audit_off_a_wrong_graph_is_still_retired(run):
    @run()
    def _(me):
        x, box = rows(me), SimpleNamespace(by=1)
        with running(me, lambda x: x + box.by, x, options={"audit": "off"}) as decode:
            box.by = 2
            assert torch.equal(decode(), x + 2)


def test_a_step_that_can_no_longer_be_captured_is_served_eagerly(run, tmp_path):
    @run()
    def _(me):
        x, box, events = rows(me), SimpleNamespace(reads=False), logged(me, tmp_path)
        with running(me, lambda x: x * (x.max().item() if box.reads else 1), x) as decode:
            box.reads = True
            assert torch.equal(decode(), x * 8)
        assert "can no longer be captured" in events("graph.diverged")[0]["explanation"]

    verdict = python("-m", "graphlife", "report", tmp_path, status=1).stdout.splitlines()[0]
    assert "differs from its eager step" in verdict


def test_a_table_that_only_another_graph_fills_is_found(run):
    @run()
    def _(me):
        x, tables = rows(me), collections.defaultdict(lambda: torch.full_like(x[0], 7))
        with running(me, lambda x: x * tables[is_capturing()], x, sizes=(4, 8)) as decode:
            tables[True].zero_()  # fresh memory could hold anything
            assert torch.equal(decode(4), x[:4] * 7) and decode.sizes == (8,)


@pytest.mark.cuda
def test_a_launch_that_escapes_the_capture_is_found(run):
    @run()
    def _(me):
        x, doubled = rows(me), rows(me)

        def step(x):
            with torch.cuda.stream(torch.cuda.default_stream()):
                torch.mul(x, 2, out=doubled)
            return doubled + x

        with running(me, step, x) as decode:
            x.fill_(5)
            assert decode().eq(15).all() and decode.sizes == ()
