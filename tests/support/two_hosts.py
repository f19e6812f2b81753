"""Two hosts on one machine: network namespaces, each with shared memory of its own.

Run it inside a new user and network namespace. It touches nothing outside those.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

ADDRESSES = ("192.0.2.1", "192.0.2.2")
ISOLATED = ["unshare", "--net", "--ipc", "--mount", "--fork", "--kill-child"]


def run(*words):
    subprocess.run([*map(str, words)], check=True, timeout=60)


def launch():
    run("ip", "link", "add", "host0", "type", "veth", "peer", "name", "host1")
    hosts = []
    for rank in range(2):
        words = [*ISOLATED, sys.executable, __file__, str(rank)]
        host = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        host.stdout.readline()
        run("ip", "link", "set", f"host{rank}", "netns", host.pid)
        print(file=host.stdin, flush=True)
        hosts.append(host)
    try:
        print(json.dumps([json.loads(host.communicate(timeout=120)[0]) for host in hosts]))
    finally:
        for host in hosts:
            host.kill()


def serve(rank):
    print("in its namespaces", flush=True)
    input()
    link = os.environ["GLOO_SOCKET_IFNAME"] = f"host{rank}"
    run("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
    run("ip", "address", "add", f"{ADDRESSES[rank]}/24", "dev", link)
    for name in ("lo", link):
        run("ip", "link", "set", name, "up")

    import torch
    import torch.distributed as dist

    import graphlife

    dist.init_process_group("gloo", f"tcp://{ADDRESSES[0]}:29500", rank=rank, world_size=2)
    options = {"group": dist.group.WORLD, "device": "cpu", "timeout": 60}
    reduce, x = graphlife.OneShotAllReduce(**options), torch.full((64,), rank + 1.0)
    with graphlife.CaptureSession("boot", **options) as boot, boot.capture("sum") as graph:
        result = reduce.all_reduce(x)
    graph.replay()
    report = {
        "namespaces": [str(Path("/proc/self/ns", kind).readlink()) for kind in ("net", "ipc")],
        "state": boot.state,
        "sums": result.unique().tolist(),
        "route": [reduce.route(x).backend, reduce.route(x).reason],
        "kinds": [resource.kind for resource in boot.resources],
    }
    try:
        with graphlife.CaptureSession("again", **options):
            if rank == 1:
                raise KeyError
    except (KeyError, graphlife.CaptureAborted) as error:
        report["failure"] = type(error).__name__
    graphlife.shutdown(timeout=60)
    print(json.dumps(report))


if __name__ == "__main__":
    serve(int(sys.argv[1])) if sys.argv[1:] else launch()
