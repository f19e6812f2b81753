"""The HTTP servers of vLLM and SGLang, on loopback. Ranks share a GPU unless there are enough."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

from tests.support import importable
from tests.support.engines import sglang_launch, vllm_launch

PATIENCE = 600
"""Seconds for a boot, which may compile beside many others."""


class Server:
    """Runs in ``folder``, which has the models, and gets ``output.txt``. Leaving it kills it.

    ``options`` are flags by their Python names, and one that is ``None`` is left out. With
    ``is_timed``, the rank waits for its turn and times its capture: see ``stopwatch``. With
    ``is_disturbed``, files in ``folder`` ask things of the ranks: see ``disturbances``.
    """

    def __init__(self, folder, options, env, *, ranks=1, is_timed=False, is_disturbed=False):
        # A bound socket keeps the kernel from giving its port to another one during the boot.
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port = self._reserved.getsockname()[1]
        self.folder, self.is_disturbed = folder, is_disturbed
        command, own = self._command(options, torch.cuda.device_count() < ranks, is_timed)
        with (folder / "output.txt").open("w") as sink:
            self.process = subprocess.Popen(
                [sys.executable, *command, "--host", "127.0.0.1", "--port", str(self.port)],
                env=os.environ | own | importable() | env,
                cwd=folder,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._reserved.close()
        self.kill()

    @property
    def output(self):
        return (self.folder / "output.txt").read_text(errors="replace")

    def wait_for(self, what, find):
        """Returns the first true result of ``find()``, which must come while the server runs."""
        deadline = time.monotonic() + PATIENCE
        while not (found := find()):
            if (status := self.process.poll()) is not None or time.monotonic() > deadline:
                raise RuntimeError(f"no {what} (exit status {status}):\n{self.output[-12000:]}")
            time.sleep(0.2)
        return found

    def wait_until_healthy(self):
        def is_healthy():
            with contextlib.suppress(OSError):
                self.ask("/health")
                return True

        self.wait_for("answer to /health", is_healthy)

    def ask(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        with contextlib.closing(connection):
            headers = {"Content-Type": "application/json"}
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise OSError(f"{path} gave status {response.status}: {text}")
        return text

    def ask_ranks(self, what, ranks):
        for rank in ranks:
            (self.folder / f"{what}-{rank}").touch()

    def pids(self):
        """Of all its processes that still run, orphans included."""
        found = set()
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                state, _, _, session, *_ = stat.read_text().rpartition(")")[2].split()
                if int(session) == self.process.pid and state != "Z":
                    found.add(int(stat.parent.name))
        return found

    def shared_memory(self):
        """The files in /dev/shm that its processes have mapped."""
        maps = (Path(f"/proc/{pid}/maps").read_text() for pid in self.pids())
        return {Path(w) for text in maps for w in text.split() if w.startswith("/dev/shm/")}

    def survivors(self, seconds, among=None):
        """Waits that long for its processes to end, and returns those that have not."""
        deadline = time.monotonic() + seconds
        while (left := self.pids() & (among or self.pids())) and time.monotonic() < deadline:
            time.sleep(0.05)
        return left

    def kill(self):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait(60)
        if left := self.survivors(60):
            raise RuntimeError(f"processes {sorted(left)} have outlived SIGKILL")


class Vllm(Server):
    NAME = "vllm"
    TINY = vllm_launch.OPTIONS

    def _command(self, options, shares_gpu, is_timed):
        options, env = dict(options), dict(vllm_launch.ENVIRONMENT)
        if shares_gpu:
            options["distributed_executor_backend"] = "mp"  # else vLLM counts the GPUs
            options["worker_cls"] = "tests.support.engines.vllm_workers.OnFirstGpu"
            env["VLLM_USE_DIRECT_DCP_A2A"] = "0"  # torch's symmetric memory wants a GPU for each
        elif is_timed:
            options["worker_cls"] = "tests.support.engines.vllm_workers.Timed"
        if self.is_disturbed:
            options["worker_extension_cls"] = "tests.support.engines.vllm_workers.Disturbed"
            env["VLLM_SERVER_DEV_MODE"] = "1"
        return [
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            options.pop("model"),
            *_flags(options),
        ], env

    def generate(self, prompts, count):
        greedy = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
        body = {"prompt": prompts, "return_token_ids": True, **greedy}
        choices = json.loads(self.ask("/v1/completions", body))["choices"]
        return [choice["token_ids"] for choice in choices]

    def update(self, path, rebinding_ranks=(), keeps_cache=False):
        """Loads weights. Returns the memory of the ranks that rebind, from before."""
        self.ask_ranks("rebind", rebinding_ranks)
        call = {"method": "reload_weights", "kwargs": {"weights_path": path}}
        if rebinding_ranks:
            call = {"method": "rebind_and_load", "args": [path]}
        results = json.loads(self.ask("/collective_rpc", call))["results"]
        if not keeps_cache:
            self.ask("/reset_prefix_cache", {"is_a_post": True})
        return [results[rank] for rank in rebinding_ranks]


class Sglang(Server):
    NAME = "sglang"
    TINY = sglang_launch.OPTIONS

    def _command(self, options, shares_gpu, is_timed):
        program = ["sglang.launch_server"]
        wanted = {"disturbed": self.is_disturbed, "on_first_gpu": shares_gpu, "timed": is_timed}
        if scheduler := next(filter(wanted.get, wanted), None):
            program = ["tests.support.engines.sglang_server", scheduler]
        return ["-m", *program, *_flags(options)], sglang_launch.ENVIRONMENT

    def generate(self, prompts, count):
        greedy = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompts, "sampling_params": greedy}
        return [answer["output_ids"] for answer in json.loads(self.ask("/generate", body))]

    def update(self, path, rebinding_ranks=(), keeps_cache=False):
        """Loads weights. Returns the memory of the ranks that rebind, from before."""
        self.ask_ranks("rebind", rebinding_ranks)
        time.sleep(1)  # the flush is refused while the last batch is in flight
        self.ask("/update_weights_from_disk", {"model_path": path, "flush_cache": not keeps_cache})
        files = (self.folder / f"memory-{rank}.json" for rank in rebinding_ranks)
        return [json.loads(file.read_text()) for file in files]


def _flags(options):
    for name, value in options.items():
        if value is None:
            continue
        yield f"--{name.replace('_', '-')}"
        if isinstance(value, dict):
            yield json.dumps(value)
        elif value is not True:
            yield from map(str, value if isinstance(value, list) else [value])
