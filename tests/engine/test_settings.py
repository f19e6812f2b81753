"""The variables that all adapters share."""

import os

import pytest

from graphlife.core.sizes import Policy
from graphlife.engine.settings import EngineSettings
from tests.support.helpers import refused


@pytest.fixture
def read(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GRAPHLIFE")]:
        monkeypatch.delenv(name)

    def read(GRAPHLIFE="1", **variables):
        monkeypatch.setenv("GRAPHLIFE", GRAPHLIFE)
        for name, text in variables.items():
            monkeypatch.setenv(f"GRAPHLIFE_{name}", text)
        return EngineSettings.from_environment()

    return read


@pytest.mark.parametrize("text", ["1", "true", "On", " YES ", "True\r"])
def test_on(read, text):
    assert read(text) == EngineSettings()
    assert read(STRICT=text, ALL_REDUCE=text, DCP=text) == EngineSettings(True, True, None, True)


@pytest.mark.parametrize("text", ["", " ", "0", "False", "OFF", "no"])
def test_off(read, text):
    assert read(DCP=text) == EngineSettings()
    assert read(text, TIMEOUT="not even looked at") is None


@pytest.mark.parametrize("text", ["65536", "65536B", "64KB", "64 KiB", "64k", "0.0625 MB"])
def test_sizes(read, text):
    assert read(ALL_REDUCE_MAX=text).all_reduce_max_bytes == 65536


def test_capture_by_size(read):
    assert not read(CAPTURE="boot", ON_ERROR="raise").policy
    assert read(CAPTURE=" Lazy\r").policy == Policy(is_lazy=True)
    assert read(CAPTURE="", ON_ERROR="SKIP").policy == Policy(skips=True)


@pytest.mark.parametrize("text", ["30", "30.0", "30s", "30 s"])
def test_seconds(read, text):
    assert read(TIMEOUT=text).timeout == 30


@pytest.mark.parametrize(
    ("name", "texts", "accepts"),
    [
        ("DCP", ["2", "enabled", "y"], "true, on or yes"),
        ("ALL_REDUCE_MAX", ["0", "-1", "0.5", "2GB", "64 bits", "64,000", "1e3", "KB"], "64 KiB"),
        ("TIMEOUT", ["0", "nan", "inf", "10m", "9" * 400], "seconds"),
        ("AUDIT", ["loud"], "'strict'"),
        ("CAPTURE", ["late", "1"], "boot or lazy"),
        ("ON_ERROR", ["ignore"], "raise or skip"),
    ],
)
def test_a_bad_value_names_the_variable_and_what_it_accepts(read, name, texts, accepts):
    for text in texts:
        with refused(f"GRAPHLIFE_{name} is '{text}'.*{accepts}"):
            read(**{name: text})
