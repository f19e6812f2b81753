"""The package works once installed, away from the checkout."""

import pickle
import shutil
import zipfile

import pytest

import graphlife
from tests.support import ROOT
from tests.support.helpers import command, python

TIMEOUT = 600


def wheel(source, folder):
    python("-m", "build", "--outdir", folder, source, timeout=TIMEOUT)  # by way of the sdist
    (built,) = folder.glob("*.whl")
    files = set(zipfile.ZipFile(built).namelist())
    assert {
        "graphlife/py.typed",
        "graphlife/report/page.html",
        "graphlife/cli/run/startup/sitecustomize.py",
        *(f"graphlife_{name}/py.typed" for name in ("b12x", "sglang", "vllm")),
        *(f"graphlife_{name}/plugin.py" for name in ("sglang", "vllm")),
        *(f"graphlife/comm/kernels/{name}" for name in ("dcp.cu", "exchange.cuh")),
    } <= files
    return built


def git_url(source, folder):
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]):
        command(*git, *words, timeout=TIMEOUT)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_demo_runs_from_an_installed_copy(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("graphlife", "integrations"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    requirement = package(source, tmp_path / "dist")
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement, timeout=TIMEOUT)
    shutil.rmtree(source)

    elsewhere = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}, "timeout": TIMEOUT}
    program = "import graphlife; print(graphlife.__file__)"
    assert python("-c", program, **elsewhere).stdout.startswith(str(site))
    assert command(site / "bin" / "graphlife", "demo", **elsewhere).stdout.count("\nok: ") == 3


def test_a_class_that_is_unpickled_works_without_an_import_of_its_name():
    """As in a worker of Ray's."""
    program = (
        f"import pickle; Session = pickle.loads({pickle.dumps(graphlife.CaptureSession)!r})\n"
        "import torch; x = torch.zeros(1)\n"
        "with Session('boot', device='cpu') as boot, boot.capture('step'): x.add_(1)\n"
        "print(*(resource.kind for resource in boot.resources))"
    )
    assert python("-c", program).stdout == "pinned graph\n"


def test_the_public_names():
    """Each is a promise to users, so adding one should be a decision."""
    assert graphlife.__all__ == [
        "CaptureAborted",
        "CaptureSession",
        "ChannelBroken",
        "DcpExchange",
        "Finding",
        "Graph",
        "GraphlifeError",
        "OneShotAllReduce",
        "Resource",
        "Runner",
        "StaleGraph",
        "UsageError",
        "Workspace",
        "configure_logging",
        "current_session",
        "live_resources",
        "nccl",
        "shutdown",
        "testing",
        "watch",
    ]
    assert graphlife.nccl.__all__ == ["configure_graph_registration"]
    assert all(hasattr(graphlife, name) and name in dir(graphlife) for name in graphlife.__all__)
