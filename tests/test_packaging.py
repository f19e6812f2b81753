"""The package works once installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT

import graphlife


def call(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(source, folder):
    call(sys.executable, "-m", "build", "--outdir", folder, source)  # by way of the sdist
    (built,) = folder.glob("*.whl")
    files = set(zipfile.ZipFile(built).namelist())
    assert {"graphlife/py.typed", "graphlife/comm/kernels/one_shot.cu"} <= files
    return built


def git_url(source, folder):
    git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]):
        call(*git, *command)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_demo_runs_from_an_installed_copy(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    requirement = package(source, tmp_path / "dist")
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    shutil.rmtree(source)

    elsewhere = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    program = "import graphlife; print(graphlife.__file__)"
    assert call(sys.executable, "-c", program, **elsewhere).startswith(str(site))
    assert call(site / "bin" / "graphlife", "demo", **elsewhere).count("\nok: ") == 3


def test_the_public_names():
    """Each is a promise to users, so adding one should be a decision."""
    assert graphlife.__all__ == [
        "CaptureAborted",
        "CaptureSession",
        "ChannelBroken",
        "Finding",
        "Graph",
        "GraphlifeError",
        "OneShotAllReduce",
        "Resource",
        "StaleGraph",
        "UsageError",
        "Workspace",
        "configure_logging",
        "current_session",
        "live_resources",
        "testing",
        "watch",
    ]
    assert all(hasattr(graphlife, name) for name in graphlife.__all__)
