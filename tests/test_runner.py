"""``CaptureSession.runner``: sizes, padding, bad input, and a capture that is tried again."""

import copy
import threading

import numpy as np
import pytest
import torch

from graphlife import StaleGraph, UsageError
from tests.support.helpers import session
from tests.support.runners import is_capturing, logged, rows, running


def test_the_smallest_graph_runs_and_eager_above_the_largest(run):
    @run()
    def _(me):
        x, calls, sizes = rows(me), [], torch.zeros(1, device=me.device)

        def step(x):
            calls.append((len(x), is_capturing()))
            sizes.fill_(len(x))
            return {"rows": x * 2, "whole": (torch.ones(4, device=x.device), None)}

        with session(me, check="off") as boot:
            decode = boot.runner("decode", step, x, sizes=[2, 4, np.int64(1), 2])
        assert calls == [(n, captured) for captured in (False, True) for n in (4, 2, 1)]
        assert [*boot.graphs] == ["decode/4", "decode/2", "decode/1"]
        assert len({record.backend.pool for record in boot._scope.graphs.values()}) == 1
        assert decode.sizes == (1, 2, 4) and "sizes (1, 2, 4)" in repr(decode)
        calls.clear()
        for n, size in [(0, 0), (1, 1), (2, 2), (3, 4), (4, 4), (5, 5), (None, 8)]:
            result = decode(n)
            assert torch.equal(result["rows"], x.add(x)[:n]) and sizes.item() == size
            assert result["whole"][0].tolist() == [1] * 4 and result["whole"][1] is None
        assert calls == [(0, False), (5, False), (8, False)]
        boot.close()


def test_with_no_sizes_there_is_one_graph_of_the_whole_inputs(run):
    @run()
    def _(me):
        x, scale = rows(me), torch.tensor(3.0, device=me.device)
        with session(me) as boot:
            alike, mixed = boot.runner("a", torch.neg, x), boot.runner("b", torch.mul, x, scale)
            none = boot.runner("c", lambda: x + 1)
        assert [*boot.graphs] == ["a", "b", "c"] and alike.sizes == (8,)
        assert torch.equal(alike(3), -x[:3]) and torch.equal(alike(), -x)
        assert torch.equal(mixed(), x * 3) and torch.equal(none(), x + 1)
        with pytest.raises(UsageError, match="no rows in common"):
            mixed(3)
        boot.close()


def test_inputs_of_different_lengths_stay_whole_with_no_sizes(run):
    @run()
    def _(me):
        x, weight = rows(me, 8, 4), rows(me, 4, 2)
        with running(me, torch.matmul, x, weight) as project:
            assert torch.equal(project(), x @ weight) and project.sizes


def test_making_a_runner_leaves_inputs_state_and_random_numbers_as_they_were(run):
    @run()
    def _(me):
        x, count, own = rows(me), torch.zeros((), device=me.device), torch.Generator()

        def step(x):
            count.add_(1)
            torch.rand(1, generator=own) if not is_capturing() else None
            return x.add_(1) + torch.rand_like(x)

        torch.manual_seed(0)
        expected, first = torch.rand_like(x), own.get_state()
        torch.manual_seed(0)
        with running(me, step, x, sizes=(4, 8), state=iter((count, own))):
            assert torch.equal(x, rows(me)) and count == 0 and own.get_state().equal(first)
            assert torch.equal(torch.rand_like(x), expected)


def test_eager_steps_keep_the_modes_of_the_capture(run):
    @run()
    def _(me):
        layer, x = torch.nn.Linear(4, 4).to(me.device), rows(me)
        with session(me) as boot, torch.inference_mode(), torch.autocast(me.device.type):
            decode = boot.runner("decode", layer, x, sizes=(4,))
        for n in (4, 8):
            assert decode(n).itemsize == 2 and not decode(n).requires_grad
        assert decode.sizes == (4,)
        boot.close()


def test_an_update_in_place_reaches_a_graph_that_was_captured_under_autocast(run):
    """Autocast caches each weight's cast, which would keep the cast out of later graphs."""

    @run()
    def _(me):
        layer, x = torch.nn.Linear(4, 4, bias=False).to(me.device), rows(me)
        with session(me, check="off") as boot, torch.autocast(me.device.type):
            decode = boot.runner("decode", layer, x, sizes=(2, 4))
        layer.weight.detach().fill_(1)
        assert decode(2)[:, 0].tolist() == [4, 8]
        boot.close()


def test_bad_arguments_change_nothing(run):
    @run()
    def _(me):
        x, count = rows(me), torch.zeros(1, device=me.device)

        def no_tensor(x):
            count.add_(1)
            return [x.add_(1).shape]

        with session(me) as boot:
            for sizes in ((), [0], [4, -1], [9], [1.5], [True], "12", 4):
                with pytest.raises(UsageError, match=r"sizes of runner 'a' of 'boot'.*8 rows"):
                    boot.runner("a", torch.neg, x, sizes=sizes)
            for match, step, inputs, state in [
                ("holds no tensor", no_tensor, [x], [count]),
                ("Pass a callable", x, [x], ()),
                ("an input .* is int", torch.add, [x, 1], ()),
                ("some state .* is Linear", torch.neg, [x], [torch.nn.Linear(1, 1)]),
            ]:
                with pytest.raises(UsageError, match=match):
                    boot.runner("a", step, *inputs, state=state)
            with pytest.raises(UsageError, match="holds no tensor"):
                boot.runner("a", lambda x: -x if len(x) > 4 else None, x, sizes=(4, 8))
            assert boot.resources == [] and count == 0 and torch.equal(x, rows(me))
            decode = boot.runner("a", torch.neg, x, sizes=(2,))
            with pytest.raises(UsageError, match="already has a graph 'a/2'"):
                boot.runner("a", torch.neg, x, sizes=(2, 4))
        assert [*boot.graphs] == ["a/2"]
        for n in (9, -1, 1.0, "1", torch.tensor(1)):
            with pytest.raises(UsageError, match="its inputs have 8"):
                decode(n)
        with pytest.raises(UsageError, match="'boot' is committed"):
            boot.runner("b", torch.neg, x)
        with pytest.raises(UsageError, match="cannot copy"):
            copy.copy(decode)
        assert torch.equal(decode(2), -x[:2])
        boot.close()


def test_a_bad_mode_names_its_source(run, monkeypatch):
    monkeypatch.setenv("GRAPHLIFE_CHECK", "1")

    @run()
    def _(me):
        with pytest.raises(UsageError, match=r"GRAPHLIFE_CHECK is '1'\. Use 'on'"), session(me):
            pass
        with pytest.raises(UsageError, match="the check of CaptureSession 'boot' is True"):
            session(me, check=True)


def test_a_runner_stops_with_its_session_and_keeps_nothing(run):
    @run()
    def _(me):
        x = rows(me)
        with session(me, disposable=True) as trial:
            discarded = trial.runner("decode", torch.neg, x, sizes=(4,))
            assert torch.equal(discarded(2), -x[:2])
        assert trial.verify() == [] and discarded.sizes == ()
        with session(me) as boot:
            mark = boot.checkpoint()
            undone = boot.runner("decode", torch.neg, x, sizes=(4,))
            boot.rollback(mark)
            decode = boot.runner("decode", torch.neg, x, sizes=(4,))
        for n in (4, 8):
            with pytest.raises(StaleGraph, match="rolled back"):
                undone(n)
        boot.suspend()
        for n in (4, 8):
            with pytest.raises(StaleGraph, match="suspended"):
                decode(n)
        boot.close()
        with pytest.raises(StaleGraph, match="closed"):
            decode(8)


@pytest.mark.parametrize("failures", [1, 2])
def test_a_capture_that_a_first_use_invalidates_is_tried_once_more(run, tmp_path, failures):
    @run()
    def _(me):
        x, left, events = rows(me), [failures], logged(me, tmp_path)

        def step(x):
            if is_capturing() and left[0]:
                left[0] -= 1
                x.sum().item()
            return x * 2

        if failures == 1:
            with running(me, step, x) as decode:
                assert torch.equal(decode(), x * 2) and decode.sizes == (8,)
        else:
            with pytest.raises(RuntimeError, match="captur"), running(me, step, x):
                pass
        assert len(events("capture.retried")) == 1


def test_an_error_of_the_step_itself_is_not_retried(run):
    @run()
    def _(me):
        captures = []

        def step(x):
            if is_capturing():
                captures.append(1)
                raise RuntimeError("the capture of this model is not supported")
            return x

        with pytest.raises(RuntimeError, match="not supported"), running(me, step, rows(me)):
            pass
        assert captures == [1]


@pytest.mark.cuda
def test_a_capture_that_another_thread_invalidates_is_tried_once_more(run):
    @run()
    def _(me):
        x, errors = rows(me), []

        def wait_for_the_device():
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                errors.append(str(error))

        def step(x):
            y = x * 2
            if is_capturing() and not errors:
                (thread := threading.Thread(target=wait_for_the_device)).start()
                thread.join(60)
            return y + 1

        with running(me, step, x) as decode:
            assert errors and torch.equal(decode(), x * 2 + 1) and decode.sizes == (8,)
