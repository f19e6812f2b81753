"""The rules of a capture, which the CPU device shares with CUDA, and recovery from failed ones."""

import gc
import threading
import weakref

import pytest
import torch
import torch.distributed as dist

from graphlife import CaptureSession, StaleGraph
from graphlife.testing import assert_no_leaks, usage
from tests.support.helpers import communicator, declared, part, session, total


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_capture_runs_nothing_and_replay_reuses_the_same_memory(run, mode):
    @run()
    def _(me):
        cache, x = torch.zeros(4, 6, device=me.device), torch.ones(2, 3, device=me.device)
        row = torch.tensor([1], device=me.device)
        with mode(), session(me) as boot, boot.capture("step") as graph:
            flat = x.T.reshape(1, 6)
            cache.index_copy_(0, row, flat)
            cache[3] += 1
            y = cache[row].sum(-1) + torch.full((1,), 0.5, device=me.device)
            noise = torch.rand(64, device=me.device)
        assert not cache.any()
        address, noises = y.data_ptr(), []
        for value in (2, 3):
            x.fill_(value)
            row.fill_(value - 2)
            graph.replay()
            assert (y.item(), y.data_ptr()) == (6 * value + 0.5, address)
            noises.append(noise.clone())
        assert cache[:, 0].tolist() == [2, 3, 0, 2]
        assert not torch.equal(*noises)
        boot.close()


def test_a_graph_keeps_the_memory_it_saw_not_the_python_name(run):
    @run()
    def _(me):
        x = torch.ones(4, device=me.device)
        original = x.detach()
        with session(me, "bare", audit="off") as bare, bare.capture("step") as graph:
            y = x * 2
        with session(me) as boot, boot.capture("step") as audited:
            x.add_(1)
        x.data = torch.zeros(4, device=me.device)
        original.fill_(4)
        graph.replay()
        assert y.tolist() == [8] * 4
        with pytest.raises(StaleGraph, match="replaced"):
            audited.replay()
        boot.close()
        bare.close()


def test_reading_values_invalidates_a_capture_even_if_caught(run):
    @run()
    def _(me):
        x = torch.ones(4, device=me.device)
        with session(me) as boot:
            for read in (lambda: x[0].item(), lambda: bool(x.any()), x.nonzero, lambda: x[x > 0]):
                with pytest.raises(RuntimeError), boot.capture("step"), pytest.raises(RuntimeError):
                    read()
            with pytest.raises(RuntimeError), boot.capture("step"):
                x.tolist()
        assert (boot.state, boot.resources) == ("committed", [])


def test_a_graph_may_sample_from_one_that_has_not_run_yet(run):
    @run()
    def _(me):
        logits = torch.tensor([[0.0, 99, 0]], device=me.device)
        with session(me) as boot:
            with boot.capture("model"):
                weights = logits.softmax(-1)
            with boot.capture("sampler"):
                chosen = torch.nn.functional.one_hot(torch.multinomial(weights, 1), 3)
        for graph in boot.graphs.values():
            graph.replay()
        assert chosen.tolist() == [[[0, 1, 0]]]
        boot.close()


@pytest.mark.cpu
def test_a_transformers_model_is_captured_on_the_cpu(run):
    @run()
    def _(me):
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)).eval()
        tokens, ask = torch.zeros(1, 5, dtype=torch.long), torch.cuda.is_current_stream_capturing
        inputs = {"input_ids": tokens, "attention_mask": torch.ones(1, 5), "use_cache": False}
        with torch.no_grad(), session(me) as boot, boot.capture("prefill") as graph:
            logits = model(**inputs).logits
        assert torch.cuda.is_current_stream_capturing is ask
        tokens.copy_(torch.arange(5))
        graph.replay()
        torch.testing.assert_close(logits, model(**inputs).logits)
        boot.close()


@pytest.mark.cpu
def test_a_torch_distributed_call_is_recorded_on_the_cpu(run):
    @run(2)
    def _(me):
        x, gathered = part(me), torch.zeros(128)
        with session(me) as boot, boot.capture("step") as graph:
            dist.all_gather(list(gathered.view(2, 64)), x)
            dist.all_reduce(x)
        assert torch.equal(x, part(me))
        graph.replay()
        assert torch.equal(x, total(me))
        assert torch.equal(gathered[64:], part(me, rank=1))
        boot.close()


def raise_error(x):
    raise KeyError


def synchronize_with_host(x):
    x.sum().item()


def leave_a_stream_unjoined(x):
    side = torch.cuda.Stream(priority=-1)  # at priority 0, it is sometimes the capture's own
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)


def run_out_of_memory(x):
    x.new_empty(1 << 48)


def process_state(me):
    state = [gc.isenabled(), torch.get_rng_state().tolist()]
    if me.device.type == "cuda":
        state += [torch.cuda.get_rng_state().tolist(), torch.cuda.current_stream()]
    return state


@pytest.mark.parametrize(
    "fault", [raise_error, synchronize_with_host, leave_a_stream_unjoined, run_out_of_memory]
)
def test_fifty_failed_captures_leave_the_process_as_it_was(run, device, fault, style):
    if device == "cpu" and fault is leave_a_stream_unjoined:
        pytest.skip("only CUDA has streams")
    expected = {raise_error: KeyError}.get(fault, RuntimeError)

    @run(timeout=300)
    def _(me):
        x = torch.ones(1 << 18, device=me.device)
        pool = torch.cuda.graph_pool_handle() if device == "cuda" else None

        def fail(pool):
            with pytest.raises(expected), session(me, "attempt") as attempt:
                block = attempt.capture("step", pool=pool)
                with torch.cuda.graph(torch.cuda.CUDAGraph(), pool) if style != "own" else block:
                    fault(x + torch.randn_like(x))
            assert attempt.state == "rolled_back"

        empty = usage()
        with session(me, "earlier") as earlier, earlier.capture("step", pool=pool) as old:
            doubled = x * 2
        state = process_state(me)
        for number in range(50):
            fail(pool if number % 2 else None)
            assert process_state(me) == state

        assert torch.randn(8, device=me.device).isfinite().all()
        with session(me) as boot, boot.capture("step", pool=pool) as new:
            tripled = x * 3
        x.fill_(2)
        old.replay()
        new.replay()
        assert (doubled.mean().item(), tripled.mean().item()) == (4, 6)
        boot.close()
        earlier.close()
        del doubled, tripled
        assert_no_leaks(empty)


def test_the_collector_runs_once_and_never_inside_a_capture(run, device, style):
    @run()
    def _(me):
        x = torch.zeros(4, device=me.device)

        class Runner:
            def __init__(self):
                self.cycle = self
                if device == "cuda":
                    self.graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(self.graph):
                        self.y = x + 1

        runners = [Runner() for _ in range(4)]
        stale = weakref.ref(runners[-1])
        gc.collect()
        runners.pop()
        passes, graphs, inside = [], [], [False]
        gc.callbacks.append(lambda phase, info: passes.append((info["generation"], inside[0])))
        with session(me) as boot:
            for number in range(3):
                graphs.append(torch.cuda.CUDAGraph() if style == "foreign" else None)
                with (
                    CaptureSession(str(number)) as owner,
                    torch.cuda.graph(graphs[-1]) if style == "foreign" else owner.capture("step"),
                ):
                    inside[0] = True
                    assert stale() is None
                    runners.pop()
                    junk = [[] for _ in range(20_000)]
                    x.add_(1)
                    del junk
                    inside[0] = False
        assert passes.count((2, False)) == 2  # the start and the end of one full pass
        assert not any(was_inside for _, was_inside in passes)
        assert (gc.isenabled(), len(declared(boot.resources))) == (True, 3)
        boot.close()


def test_a_collector_that_was_off_stays_off(run):
    @run()
    def _(me):
        x = torch.zeros(4, device=me.device)
        gc.disable()
        with session(me, disposable=True) as boot, boot.capture("step"):
            x.add_(1)
        assert not gc.isenabled()


def test_work_of_another_thread_runs_at_once_and_is_not_ours(run):
    @run(2)
    def _(me):
        reduce, x, results = communicator(me), part(me), []

        def other():
            results.append(reduce.all_reduce(part(me, seed=1)).cpu())

        with session(me) as boot, boot.capture("step") as graph:
            x.add_(1)
            thread = threading.Thread(target=other)
            thread.start()
            thread.join(60)
        assert torch.equal(results[0], total(me, seed=1).cpu())
        assert [resource.kind for resource in boot.resources] == ["pinned", "graph"]
        boot.close()
        reduce.close()
        with pytest.raises(StaleGraph):
            graph.replay()
