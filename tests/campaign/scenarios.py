"""What the ranks do. Faults can strike from the call of ``arm`` on."""

import torch
import torch.distributed as dist

import graphlife
from graphlife import CaptureSession, OneShotAllReduce
from graphlife.core import events
from tests.support.helpers import register_a_pool


class Planned(Exception):
    """Starts the rollback that a scenario is about."""


class Runner:
    """One rank's program. ``undone`` counts the calls of each undo."""

    def __init__(self, me, timeout, arm):
        self.me, self.timeout, self.arm = me, timeout, arm
        self.x = torch.ones(64, device=me.device)
        self.undone = []

    def connect(self):
        self.arm()
        self._communicator().all_reduce(self.x)

    def commit(self):
        reduce = self._communicator()
        self.arm()
        with self._session() as boot:
            self._model("target", reduce)
            self._model("draft", reduce)
        boot.suspend()
        boot.resume()
        boot.close()

    def checkpoint(self):
        reduce = self._communicator()
        with self._session(disposable=True) as boot:
            self._model("target", reduce)
            mark = boot.checkpoint()
            self._model("draft", reduce)
            self.arm()
            boot.rollback(mark)

    def rollback(self):
        reduce = self._communicator()
        with self._session():
            self._model("target", reduce)
            with CaptureSession("draft") as draft:
                self._capture(draft, reduce)
                self.arm()
                if self.me.rank == 1:
                    raise Planned

    def lazy(self):
        """The second size is captured on the first one's channel."""
        step = self._step(self._communicator())
        with self._session() as boot:
            decode = boot.runner("decode", step, self.x, sizes=(8, 64), lazy=True)
        self.arm()
        self._serve(decode, 8, 64)
        boot.close()

    def skip(self):
        """Rank 1 has no memory for the warm-up of one size."""
        step = self._step(self._communicator(), too_large=64)
        self.arm()
        with self._session() as boot:
            decode = boot.runner("decode", step, self.x, sizes=(8, 64), on_error="skip")
        self._serve(decode, 8)
        boot.close()

    def pair(self):
        self._subgroup([1, 2])

    def pair_with_host(self):
        self._subgroup([0, 1])

    def shutdown(self):
        reduce = self._communicator()
        reduce.warmup()
        with self._session() as boot:
            self._capture(boot, reduce)
        boot.suspend()
        self.arm()
        graphlife.shutdown(timeout=self.timeout)

    def _subgroup(self, ranks):
        """The third rank waits at the outer commit."""
        pair = dist.new_group(ranks)
        if is_member := self.me.rank in ranks:
            dist.all_reduce(self.x, group=pair)
            reduce = self._communicator(pair)
        dist.barrier()
        self.arm()
        with self._session() as boot:
            if is_member:
                with CaptureSession("pair", group=pair) as nested, nested.capture("decode"):
                    dist.all_reduce(reduce.all_reduce(self.x), group=pair)
        if is_member:
            nested.suspend()
            nested.resume()
        boot.close()

    def _step(self, reduce, too_large=None):
        def step(x):
            if graphlife.current_session() is None:  # a dead peer would leave a live step waiting
                return x * self.me.world_size
            if self.me.rank == 1 and len(x) == too_large:
                raise Planned("out of memory")
            return reduce.all_reduce(x)

        return step

    def _serve(self, decode, *sizes):
        for rows in sizes:
            if rows not in decode.sizes:
                assert decode(rows).eq(self.me.world_size).all()
        events.info("campaign.sizes", sizes=decode.sizes)

    def _communicator(self, group=None):
        return OneShotAllReduce(group or self.me.group, device=self.me.device, timeout=self.timeout)

    def _session(self, **options):
        me = self.me
        return CaptureSession(
            "boot", group=me.group, device=me.device, timeout=self.timeout, **options
        )

    def _model(self, name, reduce):
        with CaptureSession(name) as owner:
            self._capture(owner, reduce)

    def _capture(self, owner, reduce):
        self.undone.append(calls := [])
        owner.defer("undo", lambda: calls.append(1))
        register_a_pool(self.me)
        with owner.capture("decode"):
            dist.all_reduce(reduce.all_reduce(self.x))


SCENARIOS = ("connect", "commit", "checkpoint", "rollback", "pair", "pair_with_host", "shutdown")
SCENARIOS += ("lazy", "skip")
