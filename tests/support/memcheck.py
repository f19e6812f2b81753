"""Every kernel, for compute-sanitizer. Each tensor is an allocation, so overruns show."""

import contextlib
import itertools
import sys

import torch

from graphlife.comm import all_reduce
from graphlife.testing import run_ranks
from tests.support import references
from tests.support.helpers import communicator, exchange, scheduled, schedules, transports


def check_all(me):
    geometry = {"max_tokens": 33, "num_heads": 33, "head_dim": 520, "query_dim": 576}
    for transport, schedule in itertools.product(transports(me), schedules(me)):
        with scheduled(schedule):
            reduce = communicator(me, max_bytes=references.LARGEST_SUM, transport=transport)
            work = [(reduce, references.sum_cases(me))]
            if schedule.shots == 1:
                dcp = exchange(me, transport=transport, **geometry)
                work.append((dcp, references.dcp_cases(me, **geometry)))
        for made, cases in work:
            with contextlib.closing(made):
                for case in cases:
                    case.check(0, case.call(made, *case.inputs(0)))


def overrun(me):
    all_reduce.new_sum = lambda x: x.new_empty(len(x) - 512)
    communicator(me).all_reduce(torch.ones(1024, device=me.device))
    torch.cuda.synchronize()


if __name__ == "__main__":
    job, env = (
        overrun if "planted" in sys.argv else check_all,
        {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )
    run_ranks(job, 3, device="cuda", timeout=600, env=env)
    print("all checked")
