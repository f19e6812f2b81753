"""NVRTC needs no GPU, so the kernels are compiled everywhere."""

import concurrent.futures
import threading

import pytest

from benchmarks import all_reduce
from graphlife import GraphlifeError
from graphlife.comm.kernels_cuda import build
from graphlife.devices.cuda import native, symbols
from graphlife.devices.cuda.compiler import compile_cubin
from tests.support import launches


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("source", ["all_reduce", "dcp"])
@pytest.mark.parametrize(
    ("architecture", "world_size"), [("sm_80", 2), ("sm_89", 3), ("sm_90", 8), ("sm_120", 5)]
)
def test_the_kernels_compile(source, architecture, world_size):
    cubin = build(source, architecture, world_size, world_size - 1)
    assert cubin.startswith(b"\x7fELF") and b"pull_bfloat16" in cubin


def test_the_benchmarks_kernels_without_checks_compile():
    with all_reduce.unchecked_kernels():
        assert b"push_bfloat16" in build("all_reduce", "sm_90", 2, 0)


def compiled(body="", header="", options=()):
    files = {"small.cu": f'#include "small.cuh"\n__global__ void f(int* x) {{ {body} }}'}
    return compile_cubin("small", {**files, "small.cuh": header}, "sm_90", options)


def test_the_cache_is_used_and_survives_damage(cache):
    cubin = compiled("*x = N;", "#define N 1")
    (stored,) = (cache / "graphlife" / "kernels").glob("*.v1")
    inode = stored.stat().st_ino
    assert compiled("*x = N;", "#define N 1") == cubin and stored.stat().st_ino == inode
    stored.write_bytes(stored.read_bytes()[:1000])
    assert compiled("*x = N;", "#define N 1") == cubin
    assert compiled("*x = N;", "#define N 2") != cubin
    assert compiled("*x = N;", options=["-DN=1"]) != compiled("*x = N;", options=["-DN=2"])


def test_an_unwritable_cache_only_warns(cache, caplog):
    (cache / "graphlife").touch()
    assert compiled().startswith(b"\x7fELF")
    assert "not cached" in caplog.text


def test_a_compile_error_carries_the_compilers_words():
    with pytest.raises(GraphlifeError, match='identifier "nonsense" is undefined'):
        compiled("nonsense;")


def test_the_launches_of_the_audits_tests_compile():
    cubin = compile_cubin("launches", {"launches.cu": launches.SOURCE}, "sm_90", [])
    assert all(symbol.encode() in cubin for symbol in launches.SYMBOLS.values())


@pytest.mark.parametrize(
    ("symbol", "sizes", "pointers"),
    [
        ("triton_poi_fused_0", (8, 4, 128), [0]),
        ("_Z5typedPKfPfl", (8, 8, 8), [0, 1]),
        ("_Z9in_struct3Job", (24,), []),
        ("_Z3boxI3BoxIPfEEvT_", (8,), []),
        (
            "_ZN2at6native29vectorized_elementwise_kernelILi2ENS0_11FillFunctorIlEE"
            "St5arrayIPcLm1EEEEviT0_T1_",
            (4, 8, 8),
            [2],
        ),
        ("_Znonsense", (8,), []),
    ],
)
def test_a_symbol_tells_which_parameters_are_pointers(symbol, sizes, pointers):
    assert [n for n in range(len(sizes)) if symbols.is_pointer(symbol, sizes, n)] == pointers


@pytest.mark.parametrize("stack", [128 << 10, 8 << 20])
def test_clearing_the_stack_fits_any_thread(stack):
    usual = threading.stack_size(stack)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(threading.stack_size, usual).result()
        pool.submit(native.clear_stack).result()
        assert pool.submit(native._stack_bytes).result() >= stack
