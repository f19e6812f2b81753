"""``graphlife doctor``, on this machine and on ones that are set up badly."""

import json
import os

import pytest
import torch

from graphlife.cli.doctor import configuration, engines, machine, selftest
from tests.support.helpers import list_as_installed, python


def test_it_passes_here_and_leaves_the_users_logs_alone(device, tmp_path):
    env = {"GRAPHLIFE_LOG_DIR": str(tmp_path / "logs")}
    output = python("-m", "graphlife", "doctor", "--device", device, env=env).stdout
    print(output)
    assert f"torch {torch.__version__}" in output and f"events go to {tmp_path}/logs" in output
    assert "ok       a captured all-reduce replays right" in output and "FAILED" not in output
    assert ("GPU 0: " in output) == bool(torch.cuda.device_count())
    assert ("the kernels use peer memory" in output) == (device == "cuda")
    assert not (tmp_path / "logs").exists()


def test_each_bad_setting_comes_with_its_remedy(tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_GRAPH_REGISTER=1\n")
    env = {
        "NCCL_CONF_FILE": str(tmp_path / "nccl.conf"),
        "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync",
        "GRAPHLIFE_LOG_DIR": str(tmp_path / "nccl.conf" / "logs"),
        "GRAPHLIFE": "1",
        "GRAPHLIFE_DCP": "\x1b[2Jperhaps",
    }
    output = python("-m", "graphlife", "doctor", "--device", "cpu", env=env, status=1).stdout
    words = " ".join(output.split())
    assert "cudaMallocAsync Use the native backend" in words
    assert f"in {tmp_path}/nccl.conf, although" in words and "gone Unset that" in words
    assert "FAILED GRAPHLIFE_DCP is '\\x1b[2Jperhaps'. It accepts" in words
    assert "Not a directory Set GRAPHLIFE_LOG_DIR" in words
    assert "everything is given back" in words


@pytest.mark.parametrize("switch", ["1", "perhaps"])
def test_json_is_all_that_is_printed_and_agrees_with_the_status(tmp_path, switch):
    noisy = "import sys; 'forkserver' in ' '.join(sys.orig_argv) and print('noise', flush=True)"
    (tmp_path / "sitecustomize.py").write_text(noisy)
    env = {"GRAPHLIFE": switch, "PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    done = python("-m", "graphlife", "doctor", "--json", "--device", "cpu", env=env, status=None)
    found, is_ok = json.loads(done.stdout), switch == "1"
    assert (found["graphlife_doctor"], found["ok"], done.returncode) == (1, is_ok, 1 - is_ok)
    assert "noise" in done.stderr
    failures = [each["section"] for each in found["checks"] if each["status"] == "failed"]
    assert failures == ([] if is_ok else ["Settings"])
    last = {"section": "Self-test", "status": "ok", "text": "everything is given back"}
    assert found["checks"][-1] == last | {"remedy": ""}


def test_the_preview_of_nccls_policy_changes_nothing(monkeypatch):
    monkeypatch.delenv("NCCL_GRAPH_REGISTER", raising=False)
    first, again = ([check.text for check in configuration.registration()] for _ in range(2))
    assert first == again and [text.split()[0] for text in first] == ["on", "off"]


@pytest.mark.parametrize(
    ("release", "is_old"), [("0.0.9.post1", True), ("0.0.10b1", False), ("0.0.10", False)]
)
def test_a_memory_saver_that_cannot_free_a_pool_is_named(tmp_path, monkeypatch, release, is_old):
    monkeypatch.syspath_prepend(list_as_installed(tmp_path, "torch_memory_saver", release))
    found = [check for check in configuration.allocator() if "cannot free" in check.text]
    assert [check.status for check in found] == ["warning"] * is_old
    assert all(release in check.text and ">=0.0.10" in check.remedy for check in found)


def test_a_self_test_that_fails_says_why(monkeypatch):
    monkeypatch.setenv("GRAPHLIFE_AUDIT", "loud")
    (check,) = selftest.run(2, "cpu")
    assert check.status == "FAILED" and "GRAPHLIFE_AUDIT is 'loud'" in check.text


def test_a_package_whose_import_kills_the_process_is_a_finding(tmp_path, monkeypatch):
    (tmp_path / "b12x.py").write_text("import os; print('no such GPU', flush=True); os._exit(7)")
    monkeypatch.syspath_prepend(list_as_installed(tmp_path, "b12x", "9"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    *_, check = engines.installed()
    assert check[:2] == ("FAILED", "b12x cannot be imported (exit status 7): no such GPU")


@pytest.mark.parametrize(
    ("place", "node", "expected"),
    [
        ("pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:10.0/0000:04:00.0", 0, "through a switch"),
        ("pci0000:00/0000:00:02.0/0000:05:00.0", 0, "through a host bridge"),
        ("pci0000:40/0000:40:01.0/0000:41:00.0", 0, "across host bridges"),
        ("pci0000:80/0000:80:01.0/0000:81:00.0", 1, "across NUMA nodes"),
    ],
)
def test_the_path_between_two_gpus(tmp_path, place, node, expected):
    first = tmp_path / "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:08.0/0000:03:00.0"
    assert "does not show" in machine.pci_path(first, tmp_path / place)
    for gpu, its in ((first, 0), (tmp_path / place, node)):
        gpu.mkdir(parents=True)
        (gpu / "numa_node").write_text(f"{its}\n")
    assert machine.pci_path(first, tmp_path / place) == expected
