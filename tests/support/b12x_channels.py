"""b12x's own pools and channels without a GPU. Only the CUDA runtime and the kernels are ours."""

import collections
import functools
import itertools
import math
import types

import pytest
import torch
import torch.distributed as dist
from b12x.comm.pcie import pcie_dcp_a2a, pcie_oneshot

import graphlife
import graphlife_b12x

RELEASE = graphlife_b12x.releases.installed()
TAKES_PLANS = hasattr(pcie_oneshot, "require_prepared")
TOKENS, HEAD_DIM, QUERY_DIM, MAX_SIZE = 4, 16, 24, 4096


def accept_gloo():
    """1.1.0 insists on NCCL."""
    if not TAKES_PLANS and hasattr(pcie_oneshot, "_object_broadcast_device"):
        pcie_oneshot._object_broadcast_device = lambda group: torch.device("cpu")


def fails(me, culprit, text, own=RuntimeError):
    """The culprit raises its own error, and its peers name it."""
    if me.rank == culprit:
        return pytest.raises(own, match=text)
    return pytest.raises(graphlife.CaptureAborted, match=f"rank {culprit} failed with .*{text}")


class Runtime:
    """What b12x asks of CUDA. ``failures`` counts the calls of each name that are to fail."""

    def __init__(self):
        self.exports, self.imports = set(), set()
        self.failures = collections.Counter()
        self.graphs_at_unmap = []
        self._addresses = itertools.count(1 << 20, 1 << 20)

    def fail_if_due(self, name):
        if self.failures[name]:
            self.failures[name] -= 1
            raise RuntimeError(f"{name} broke")

    def cudaMalloc(self, nbytes):
        self.fail_if_due("malloc")
        self.exports.add(address := next(self._addresses))
        return address

    def cudaIpcGetMemHandleBytes(self, address):
        return str(address).encode()

    def cudaIpcOpenMemHandleBytes(self, handle):
        self.fail_if_due("map")
        self.imports.add(address := next(self._addresses))
        return address

    def cudaIpcCloseMemHandle(self, address):
        self.fail_if_due("unmap")
        self.graphs_at_unmap += [r for r in graphlife.live_resources() if r.kind == "graph"]
        self.imports.remove(address)

    def cudaFree(self, address):
        self.fail_if_due("free")
        self.exports.remove(address)


def flat(x):
    """What a kernel makes of a tensor: packs of 16 bytes from its address on."""
    assert x.data_ptr() % 16 == 0, "misaligned address"
    return x.as_strided([x.numel()], [1]).view(x.shape)


class Kernels:
    """A channel's extension in 1.1.0, and its plan in 1.5.1. They refuse a closed channel."""

    def __init__(self, group):
        self.group, self.channel, self.is_live = group, None, torch.ones(1)
        self.launches = 0

    def stacked(self, x):
        self.launches += 1
        x = flat(x)
        torch._assert_async(self.is_live, "the channel is closed")
        rows = [torch.empty_like(x) for _ in range(self.group.size())]
        dist.all_gather(rows, x, group=self.group)
        return torch.stack(rows)

    def init_custom_ar(self, *layout):
        return 1

    init_dcp_a2a = register_pcie_buffers = init_custom_ar

    def dispose(self, handle):
        self.is_live.zero_()

    def all_reduce(self, handle, x, out, *unused):
        out.copy_(functools.reduce(torch.add, self.stacked(x).float()))

    def all_reduce_fused_add_rms_norm(self, handle, x, residual, weight, out, total, eps, *unused):
        self.all_reduce(handle, x, total)
        total.add_(flat(residual))
        out.copy_(
            torch.nn.functional.rms_norm(total.float(), x.shape[-1:], flat(weight).float(), eps)
        )

    def all_gather_heads(self, handle, q, out, *unused):
        out.copy_(torch.cat(list(self.stacked(q)), dim=1))

    def lse_reduce_scatter(self, handle, x, lse, out, is_base_e, *unused):
        weights = (self.stacked(lse) * (1 if is_base_e else math.log(2))).softmax(0)
        merged = (self.stacked(x) * weights.unsqueeze(-1)).sum(0)
        out.copy_(merged.chunk(self.group.size(), dim=1)[self.group.rank()])

    def require_runtime(self, channel):
        if channel is not self.channel:
            raise ValueError("the plan is another channel's")

    def run_plain(self, *tensors):
        self.all_reduce(1, *tensors)

    def run_fused(self, *tensors):
        self.all_reduce_fused_add_rms_norm(1, *tensors)

    def launcher(self, is_captured):
        return self


class Dcp(pcie_dcp_a2a.PCIeDCPA2A):
    def _launch_all_gather_heads(self, q, out, *, launcher, **unused):
        launcher.all_gather_heads(1, q, out)

    def _launch_lse_reduce_scatter(self, x, lse, out, *, launcher, natural_log, **unused):
        launcher.lse_reduce_scatter(1, x, lse, out, natural_log)


class Rig:
    """One rank's two adapters. On a GPU, nothing of b12x is replaced."""

    def __init__(self, me, *, timeout=60, dcp_group=None):
        torch.testing.assert_close(0, 0)  # its first call imports much, and tests have deadlines
        self.me, self.runtime, self.made = me, Runtime(), []
        self.dcp_group = dcp_group or me.group
        self.heads = 2 * self.dcp_group.size()
        common, summing, merging = {"device": me.device, "timeout": timeout}, {}, {}
        if me.device.type == "cpu":
            summing["channel_factory"], merging["channel_factory"] = self._one_shot, self._dcp
            accept_gloo()
            dist.barrier()  # start-up skew must not count against a brief timeout
            if TAKES_PLANS:
                pcie_oneshot.require_prepared = pcie_dcp_a2a.require_prepared = lambda plan, *_: (
                    plan
                )
        else:  # each rank builds one of the two kernel files, and finds the other built
            (pcie_oneshot, pcie_dcp_a2a)[me.rank % 2]._load_extension()
        summing.update(max_size=MAX_SIZE, eager_buffer_bytes=MAX_SIZE)
        merging.update(max_tokens=TOKENS, head_dim=HEAD_DIM, query_dim=QUERY_DIM)
        self.reduce = graphlife_b12x.AllReduce(me.group, **summing, **common)
        self.exchange = graphlife_b12x.DcpExchange(
            self.dcp_group, num_heads=self.heads, **merging, **common
        )

    def plan(self, pool):
        channel = pool.warmup()
        return channel.kernels if TAKES_PLANS and channel else None

    def sum(self, x):
        return self.reduce.all_reduce(x, plan=self.plan(self.reduce))

    def step(self):
        """Every operation, on inputs that every rank can make. `check` takes the result."""
        reduce, exchange = self.reduce, self.exchange
        mine = self.inputs[self.me.rank]
        summing, merging = {"plan": self.plan(reduce)}, {"plan": self.plan(exchange)}
        return [
            reduce.all_reduce(mine.x, **summing),
            *reduce.all_reduce_add_rms_norm(mine.x, mine.residual, mine.weight, 0.5, **summing),
            exchange.all_gather_heads(mine.q, **merging),
            *(exchange.lse_reduce(mine.out, mine.lse, base=base, **merging) for base in "e2"),
        ]

    def capture(self, owner, label="step"):
        """Returns what replays the graph, and checks its results."""
        self.check(self.step())
        with owner.capture(label) as graph:
            results = self.step()

        def replay():
            for result in results:
                result.zero_()
            graph.replay()
            self.check(results)

        return replay

    def check(self, results):
        mine = self.inputs[self.me.rank]
        sharing = [self.inputs[rank] for rank in dist.get_process_group_ranks(self.dcp_group)]
        total = sum(rank.x.double() for rank in self.inputs)
        stream = total + mine.residual
        normed = stream * (stream.square().mean(-1, keepdim=True) + 0.5).rsqrt() * mine.weight
        expected = [total, normed, stream, torch.cat([rank.q for rank in sharing], dim=1)]
        for base in (math.e, 2):
            masses = [(base ** rank.lse.double()).unsqueeze(-1) for rank in sharing]
            merged = sum(m * rank.out for m, rank in zip(masses, sharing, strict=True))
            expected.append((merged / sum(masses)).split(2, dim=1)[self.dcp_group.rank()])
        for found, wanted in zip(results, expected, strict=True):
            torch.testing.assert_close(found.double(), wanted.double(), rtol=5e-3, atol=5e-3)

    @functools.cached_property
    def inputs(self):
        generator = torch.Generator().manual_seed(0)

        def random(*shape, dtype=torch.float16):
            return torch.randn(shape, generator=generator).to(self.me.device, dtype)

        return [
            types.SimpleNamespace(
                x=random(TOKENS, 64),
                residual=random(TOKENS, 64),
                weight=random(64),
                q=random(TOKENS, 2, QUERY_DIM),
                out=random(TOKENS, self.heads, HEAD_DIM),
                lse=random(TOKENS, self.heads, dtype=torch.float32),
            )
            for _ in range(self.me.world_size)
        ]

    def close(self):
        self.exchange.close()
        self.reduce.close()
        self.assert_all_is_free()

    def assert_all_is_free(self):
        assert not self.runtime.exports and not self.runtime.imports
        assert not graphlife.live_resources()
        assert not pcie_oneshot._ABANDONED_PCIE_RUNTIME_QUARANTINE
        assert not pcie_oneshot._RETAINED_FAILED_IPC_EXPORTS

    def _one_shot(self, stream):
        return self._channel(
            pcie_oneshot.PCIeOneshotAllReduce,
            self.me.group,
            "eager_buffer_ptrs0 eager_buffer_ptrs1",
            eager_buffer_bytes=MAX_SIZE,
            max_size=MAX_SIZE,
            rank_data_bytes=64,
        )

    def _dcp(self, stream):
        return self._channel(
            Dcp,
            self.dcp_group,
            "staging0_ptrs staging1_ptrs",
            max_batch_size=TOKENS,
            total_heads=self.heads,
            head_dim=HEAD_DIM,
            query_head_dim=QUERY_DIM,
            output_capacity_elems=TOKENS * self.heads * QUERY_DIM,
            lse_offset=0,
            lse_capacity=TOKENS * self.heads,
        )

    def _channel(self, kind, group, slots, **layout):
        """The slab comes from b12x's own collective allocation."""
        runtime, kernels = self.runtime, Kernels(group)
        allocate = pcie_oneshot.PCIeOneshotAllReduce._allocate_shared_buffer
        slab = allocate(group, 1 << 20, zero_fill=False, ipc=runtime)
        if runtime.failures["factory"]:  # perhaps on this rank alone, unlike b12x's own failures
            runtime.imports -= set(slab.remote_ptrs)
            runtime.exports.remove(slab.local_ptr)
            runtime.fail_if_due("factory")
        for number, slot in enumerate(slots.split(), 1):
            layout[slot] = [address + (number << 16) for address in slab.peer_ptrs]
        channel = kernels.channel = kind(
            rank=group.rank(),
            world_size=group.size(),
            device="cpu",
            signal_ptrs=slab.peer_ptrs,
            ipc=runtime,
            owned_buffers=[slab],
            ext_module=kernels,
            **layout,
        )
        channel.kernels = kernels
        self.made.append(kernels)
        return channel
