"""Weight updates and broken steps in vLLM's own classes, with graphlife's CPU graphs for CUDA's."""

import contextlib
import functools
import gc
import importlib
import importlib.util
import pkgutil
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from graphlife import ChannelBroken, current_session, live_resources
from graphlife_vllm import capture, recapture, releases, steps
from tests.integrations.vllm.test_hook_points import OFFLINE, ON_CPU, load, start_a_rank, unbuilt
from tests.support.forks import forked
from tests.support.helpers import SHORT, communicator, read_events

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="a fork cannot use a GPU")

find = pkgutil.resolve_name
V1_RUNNER = "vllm.v1.worker.gpu_model_runner"
NAME = "CudaGraphManager"  # of its session
HAS_V1 = releases.HOOK_POINTS["v1_capture_model"].is_needed


@pytest.fixture(scope="module", autouse=True)
def imported():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        for point in releases.HOOK_POINTS.values():
            point.locate()
        yield


class Graph:
    def replay(self):
        self.recorded.replay()


@contextlib.contextmanager
def graph(cuda_graph, *args, **kwargs):
    with current_session().capture("full/1") as cuda_graph.recorded:
        yield


class Engine:
    """vLLM's engine core, executor, worker, V2 runner and graph manager, around one multiplication.

    They are made without their constructors, which need a GPU.
    """

    def __init__(self):
        self.model, self.out = nn.Linear(1, 1).requires_grad_(False), torch.zeros(1, 1)
        self.model.weight.fill_(1)
        self.streams = []
        self.manager = self._manager()
        self.blocks = [torch.ones(4), torch.ones(4)]
        self.runner = unbuilt(
            "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
            model=self.model,
            **dict.fromkeys(("model_state", "speculator", "lora_config")),
            req_states=SimpleNamespace(req_id_to_index={}),
            block_tables=SimpleNamespace(
                input_block_tables=self.blocks[:1],
                block_tables=[SimpleNamespace(gpu=self.blocks[1])],
            ),
        )
        self.runner.capture_model = functools.partial(
            capture.capture_model, lambda _: self.manager.capture(self._forward), self.runner
        )
        self.parallel = SimpleNamespace(
            distributed_executor_backend="uni",
            data_parallel_size=1,
            enable_elastic_ep=False,
            decode_context_parallel_size=1,
        )
        config = SimpleNamespace(
            parallel_config=self.parallel, device_config=SimpleNamespace(device_type="cuda")
        )
        self.worker = unbuilt(
            "vllm.v1.worker.gpu_worker:Worker",
            device=torch.device("cpu"),
            model_runner=self.runner,
            vllm_config=config,
        )
        wrapper = unbuilt("vllm.v1.worker.worker_base:WorkerWrapperBase", worker=self.worker)
        executor = unbuilt(
            "vllm.v1.executor.uniproc_executor:UniProcExecutor", driver_worker=wrapper
        )
        self.core = unbuilt(
            "vllm.v1.engine.core:EngineCore", model_executor=executor, vllm_config=config
        )
        self._start()

    def _start(self):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        groups = find("vllm.distributed.parallel_state")
        group = groups.GroupCoordinator([[0]], 0, "gloo", use_device_communicator=False)
        groups._WORLD = groups._TP = groups._PP = groups._PCP = group
        torch.version.cuda, torch.cuda.CUDAGraph, torch.cuda.graph = "13.0", Graph, graph
        type(find("vllm.platforms:current_platform")).graph_pool_handle = object
        load()
        self.state = start_a_rank(self.worker)
        self.runner.capture_model()
        recapture.remember(self.state)

    def _manager(self):
        utils = importlib.import_module("vllm.v1.worker.gpu.cudagraph_utils")
        utils.graph_capture = self._graph_capture
        utils.capture_pool = lambda pool, config: contextlib.nullcontext(pool)
        utils.current_stream = utils.descs_to_warm = lambda *args: ()
        full = utils.BatchExecutionDescriptor(utils.CUDAGraphMode.FULL, 1, 1)
        return unbuilt(
            "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager",
            **dict.fromkeys(
                ("device", "pool", "vllm_config", "compilation_config", "max_num_reqs")
            ),
            **dict.fromkeys(("ubatch_runner", "use_breakable_cg", "_lora_dispatch_map")),
            **dict.fromkeys(("_max_full_descs_to_capture", "_capture_mem_samples")),
            graphs={},
            _capture_descs={full.cg_mode: [full]},
            _candidates={(1, 0): [full]},
        )

    def _graph_capture(self, *args, **kwargs):
        context = find("vllm.distributed.parallel_state:GraphCaptureContext")(object())
        recapture.graph_capture(lambda _, given: self.streams.append(given.stream), None, context)
        return contextlib.nullcontext(context)

    def _forward(self, *args, **kwargs):
        return lambda mode: self.out.copy_(2 * self.model.weight)

    def step(self, finished=()):
        """Returns the result, and the mode that vLLM's manager chose."""

        def execute_model(worker, scheduler_output):
            batch = self.manager.dispatch(1, 1, None, 0)
            is_full = batch.cg_mode.name == "FULL"
            self.manager.run_fullgraph(batch) if is_full else self._forward()(batch.cg_mode)
            return self.out.item(), batch.cg_mode.name

        scheduled = find("vllm.v1.core.sched.output:SchedulerOutput").make_empty()
        scheduled.total_num_scheduled_tokens, scheduled.finished_req_ids = 1, set(finished)
        return steps.execute_model(execute_model, self.worker, scheduled)

    def rebind(self, value):
        new = nn.Parameter(torch.full((1, 1), value), requires_grad=False)
        self.core.collective_rpc("apply_model", args=(lambda model: setattr(model, "weight", new),))


def graph_owners():
    return [resource.owner for resource in live_resources() if resource.kind == "graph"]


@pytest.mark.parametrize("audit", ["on", "off"])
def test_a_call_that_rebinds_is_followed_by_a_recapture_and_one_in_place_is_not(audit):
    @forked(GRAPHLIFE="1", GRAPHLIFE_AUDIT=audit)
    def _():
        engine = Engine()
        engine.core.collective_rpc(lambda worker: worker.get_model().weight.fill_(2))
        assert (engine.step(), graph_owners()) == ((4, "FULL"), [f"boot/{NAME}"])
        engine.rebind(3.0)
        assert (engine.step(), graph_owners()) == ((6, "FULL"), [f"recapture/{NAME}"])
        assert engine.manager.pool is not None and not any(map(torch.any, engine.blocks))
        assert engine.streams[0] is engine.streams[1]


def test_the_manager_runs_eagerly_until_the_last_request_in_flight_has_finished():
    @forked(GRAPHLIFE="1")
    def _():
        engine = Engine()
        engine.runner.req_states.req_id_to_index = {"first": 0, "second": 1}
        engine.rebind(3.0)
        assert engine.step() == engine.step({"first"}) == (6, "NONE")
        assert graph_owners() == [] and all(map(torch.all, engine.blocks))
        assert engine.step({"first", "second"}) == (6, "FULL")


def test_under_an_external_launcher_only_a_call_that_rebinds_leads_to_a_vote(tmp_path):
    @forked(GRAPHLIFE="1", GRAPHLIFE_LOG_DIR=str(tmp_path))
    def _():
        engine = Engine()
        engine.parallel.distributed_executor_backend = "external_launcher"
        engine.core.collective_rpc("get_model")
        assert engine.step() == (2, "FULL")
        assert "the weight update" not in {e.get("session") for e in read_events(tmp_path, 0)}
        engine.rebind(3.0)
        assert engine.step() == (6, "FULL")


def test_a_data_parallel_engine_stays_eager():
    @forked(GRAPHLIFE="1")
    def _():
        engine = Engine()
        engine.parallel.data_parallel_size = 2
        engine.rebind(3.0)
        assert engine.step() == engine.step() == (6, "NONE")


def test_the_v1_runners_dispatchers_choose_no_graph_until_the_capture():
    if not HAS_V1():
        pytest.skip("this release has no V1 runner")

    @forked(GRAPHLIFE="1")
    def _():
        engine, modes = Engine(), find("vllm.config:CUDAGraphMode")
        batch = find("vllm.forward_context:BatchDescriptor")(1)
        dispatchers = [
            unbuilt(
                "vllm.v1.cudagraph_dispatcher:CudagraphDispatcher",
                compilation_config=SimpleNamespace(max_cudagraph_capture_size=1),
                cudagraph_mode=modes.PIECEWISE,
                cudagraph_keys={modes.PIECEWISE: {batch}, modes.FULL: set()},
                keys_initialized=True,
                _create_padded_batch_descriptor=lambda *args: batch,
            )
            for _ in range(2)
        ]
        seen, slots = [], torch.ones(4)

        def note():
            seen.append([dispatcher.dispatch(1)[0].name for dispatcher in dispatchers])

        engine.worker.model_runner = unbuilt(
            f"{V1_RUNNER}:GPUModelRunner",
            cudagraph_dispatcher=dispatchers[0],
            drafter=SimpleNamespace(
                cudagraph_dispatcher=dispatchers[1], _slot_mapping_buffer=slots
            ),
            input_batch=SimpleNamespace(block_table=(blocks := [1])),
            requests={"first": None},
            lora_config=None,
            capture_model=note,
            get_model=lambda: engine.model,
        )
        graphs = recapture.WorkerGraphs(engine.state, {"first"})
        assert graphs.is_idle() and graphs.obstacle() is None
        graphs.serve_eagerly()
        note()
        graphs.capture()
        assert seen == [["NONE"] * 2, ["PIECEWISE"] * 2] and not blocks and not slots.any()


@pytest.mark.cpu
def test_compiled_code_reads_a_new_parameter_and_keeps_no_old_one(run, tmp_path):
    if HAS_V1():
        pytest.skip("this release compiles only beside its own CPU kernels")
    env = {"GRAPHLIFE": "1", "VLLM_CACHE_ROOT": str(tmp_path), "VLLM_DISABLE_COMPILE_CACHE": "1"}

    @run(env=env | ON_CPU | OFFLINE | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}, timeout=400)
    def _(me):
        from vllm import config
        from vllm.compilation.decorators import support_torch_compile
        from vllm.compilation.passes.utility import fix_functionalization
        from vllm.forward_context import set_forward_context

        # That pass looks up vLLM's compiled kernels.
        fix_functionalization.FixFunctionalizationPass.__call__ = lambda self, graph: None

        @support_torch_compile
        class Model(nn.Module):
            def __init__(self, *, vllm_config, prefix=""):
                super().__init__()
                self.weight = nn.Parameter(torch.ones(2, 2), requires_grad=False)

            def forward(self, x: torch.Tensor):
                return x @ self.weight

        vllm_config, x = config.VllmConfig(), torch.eye(2).repeat(2, 1)
        compilation = vllm_config.compilation_config
        compilation.mode, compilation.backend = config.CompilationMode.VLLM_COMPILE, "inductor"
        compilation.compile_sizes = []
        worker = unbuilt("vllm.v1.worker.gpu_worker:Worker", device=me.device)
        state = start_a_rank(worker)
        with config.set_current_vllm_config(vllm_config), set_forward_context(None, vllm_config):
            model = Model(vllm_config=vllm_config)
            worker.model_runner = SimpleNamespace(get_model=lambda: model)
            model(x)
            recapture.remember(state)
            old, new = weakref.ref(model.weight), torch.arange(4.0).view(2, 2)
            model.weight = nn.Parameter(new, requires_grad=False)
            gc.collect()
            assert torch.equal(model(x)[:2], new) and old() is None and not model.do_not_compile

            model.weight = nn.Parameter(new.T, requires_grad=False)
            recapture.WorkerGraphs(state, set()).stop_compiled_code()
            assert torch.equal(model(x)[:2], new.T) and state.has_stopped_compiled_code
        state.shutdown.close()


@pytest.mark.cpu
def test_no_executor_gets_the_output_of_a_broken_step(run):
    @run(2, env={"GRAPHLIFE": "1", "GRAPHLIFE_ALL_REDUCE": "1"} | ON_CPU | OFFLINE, timeout=300)
    def _(me):
        state = start_a_rank(unbuilt("vllm.v1.worker.gpu_worker:Worker", device=me.device))
        state.dispatch.adopt(reduce := communicator(me, timeout=SHORT))
        x, sent = torch.ones(4), []
        with (
            state.boots.transaction("boot", me.group, me.group),
            current_session().capture("step") as step,
        ):
            reduce.all_reduce(x)

        def replay():
            with contextlib.suppress(ChannelBroken):  # which a GPU's kernel cannot raise
                step.replay()

        def output(finish):
            """The step ends only as vLLM waits for its copy, as on a GPU."""
            result = find("vllm.v1.outputs:ModelRunnerOutput")(["first"], {"first": 0})
            made = unbuilt(
                "vllm.v1.worker.gpu.async_utils:AsyncOutput",
                model_runner_output=result,
                copy_event=SimpleNamespace(synchronize=finish),
                sampled_token_ids=torch.tensor([[7]]),
                num_sampled_tokens_np=torch.tensor([1]),
            )
            type(made).__getattr__ = lambda self, name: None  # all that is optional
            return made

        def send(finish):
            process = unbuilt(
                "vllm.v1.executor.multiproc_executor:WorkerProc",
                worker_response_mq=SimpleNamespace(enqueue=sent.append),
            )
            (
                thread := threading.Thread(target=process.enqueue_output, args=[output(finish)])
            ).start()
            thread.join(60)
            return sent[-1][-2].name, sent[-1][-1]

        status, result = send(replay)
        assert (status, result.sampled_token_ids) == ("SUCCESS", [[7]])
        if me.rank == 0:
            status, result = send(replay)
            assert status == "FAILURE" and "rank 1" in result
            future = find("vllm.v1.executor.uniproc_executor:AsyncOutputFuture")
            with pytest.raises(ChannelBroken):
                future(output(lambda: None), True).result()
        dist.barrier()
        state.shutdown.close()
