"""When NCCL's graph registration is turned off, and how its variable is read."""

import itertools
import os
import pwd
import types

import pytest
import torch
import torch.distributed as dist

from graphlife import _torch_compat
from graphlife.nccl import configure_graph_registration, variables
from tests.support.helpers import capture_sum, refused, session

NAME, LOCAL = "NCCL_GRAPH_REGISTER", "NCCL_LOCAL_REGISTER"


@pytest.fixture(autouse=True)
def files(monkeypatch, tmp_path):
    """NCCL's three files, none of which exists yet."""
    for name in (NAME, "NCCL_CONF_FILE", LOCAL, "WORLD_SIZE"):
        monkeypatch.setenv(name, "")  # so that what the policy sets is undone
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(variables, "cached", {})
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: types.SimpleNamespace(pw_dir=str(tmp_path)))
    monkeypatch.setattr(variables, "SYSTEM_FILE", tmp_path / "system.conf")
    names = {"home": ".nccl.conf", "system": "system.conf", "chosen": "chosen.conf"}
    return {place: tmp_path / name for place, name in names.items()}


HAZARDS = {  # (pausable_pool, off_if_multi_rank, world_size)
    (False, False, 1): False,
    (False, False, 2): False,  # data-parallel attention is this row
    (False, False, None): False,
    (False, True, 1): False,
    (False, True, 2): True,
    (False, True, None): True,
    (True, False, 1): True,
    (True, False, 2): True,
    (True, False, None): True,
    (True, True, 1): True,
    (True, True, 2): True,
    (True, True, None): True,
}
CHOICES = [
    (None, None),
    ("environment", ""),
    *itertools.product(["environment", "chosen", "home", "system"], ["0", "1"]),
]


@pytest.mark.parametrize(("place", "value"), CHOICES)
@pytest.mark.parametrize("case", HAZARDS, ids=str)
def test_the_truth_table(case, place, value, files, monkeypatch, caplog):
    if place == "environment":
        monkeypatch.setenv(NAME, value)
    elif place is not None:
        files[place].write_text(f"{NAME}={value}\n")
    if place == "chosen":
        monkeypatch.setenv("NCCL_CONF_FILE", str(files[place]))
    before, is_hazard = os.environ.get(NAME), HAZARDS[case]

    options = dict(zip(("pausable_pool", "off_if_multi_rank", "world_size"), case, strict=True))
    decision = configure_graph_registration(**options)

    assert decision.enabled == (value == "1" if value else not is_hazard)
    assert os.environ.get(NAME) == ("0" if is_hazard and not value else before)
    assert ("Unset that" in caplog.text) == bool(caplog.text) == (is_hazard and value == "1")
    if value:
        assert f"{NAME}='{value}' in {files.get(place, 'the environment')}" in decision.reason
    else:
        cause = "is pausable" if case[0] else "several ranks" if is_hazard else "NCCL's default"
        assert cause in decision.reason
    assert configure_graph_registration(**options).enabled == decision.enabled


REJECTS_WORDS = (_torch_compat.nccl_version() or ()) >= (2, 32)
SPELLINGS = {
    **dict.fromkeys(["1", "2", "-1", " 1", "0x1", "010", "1 # on", "1\r", "9" * 30], True),
    **dict.fromkeys(["0", "00", "0x0", "08", "0.5"], False),
    **dict.fromkeys(["true", "on", '"1"', " "], REJECTS_WORDS),
}


@pytest.mark.parametrize("text", SPELLINGS)
def test_a_value_is_a_number_as_c_reads_it(text, monkeypatch):
    monkeypatch.setenv(NAME, text)
    assert configure_graph_registration(pausable_pool=True).enabled == SPELLINGS[text]


@pytest.mark.parametrize(("release", "is_on"), [((2, 31, 2), False), ((2, 32, 3), True)])
def test_a_word_leaves_registration_on_from_nccl_2_32(release, is_on, monkeypatch):
    monkeypatch.setattr(_torch_compat, "nccl_version", lambda: release)
    monkeypatch.setenv(NAME, "false")
    assert configure_graph_registration(pausable_pool=True).enabled == is_on


def test_the_first_place_that_has_the_variable_wins(files, monkeypatch):
    def is_on():
        return configure_graph_registration(pausable_pool=False).enabled

    files["system"].write_bytes(b"\xff\n" + f"{NAME}=0\n{NAME}=1".encode())
    files["home"].write_text(f"#{NAME}=1\n {NAME}=1\n{NAME} =1\nexport {NAME}=1\n{NAME}S=1\n")
    assert not is_on()
    files["home"].write_text(f"{NAME}=1")
    assert is_on()
    monkeypatch.setenv("NCCL_CONF_FILE", str(files["chosen"]))  # instead of the home folder's
    assert not is_on()
    monkeypatch.setenv(NAME, "")
    assert is_on()


@pytest.mark.parametrize(("version", "is_on"), [((2, 29, 7), False), ((2, 30, 3), True)])
def test_the_home_folder_is_the_one_that_this_nccl_takes(version, is_on, files, monkeypatch):
    files["home"].write_text(f"{NAME}=0")
    (elsewhere := files["home"].with_name("elsewhere")).mkdir()
    (elsewhere / ".nccl.conf").write_text(f"{NAME}=1")
    monkeypatch.setenv("HOME", str(elsewhere))
    monkeypatch.setattr(_torch_compat, "nccl_version", lambda: version)
    assert configure_graph_registration(pausable_pool=True).enabled == is_on


@pytest.mark.parametrize("is_nccl2", [False, True])
@pytest.mark.parametrize("is_pausable", [False, True])
@pytest.mark.parametrize("graph", [None, "0"])
@pytest.mark.parametrize("local", [None, "1"])
def test_nccl2_is_kept_from_registering_a_pausable_pool(
    is_nccl2, is_pausable, graph, local, monkeypatch, caplog
):
    monkeypatch.setattr(_torch_compat, "is_nccl2_the_default", lambda: is_nccl2)
    for name, value in {NAME: graph, LOCAL: local}.items():
        if value:
            monkeypatch.setenv(name, value)
    decision = configure_graph_registration(pausable_pool=is_pausable)
    is_needed = is_nccl2 and is_pausable
    assert os.environ.get(LOCAL) == (local or ("0" if is_needed else None))
    is_overruled = is_needed and local == "1"
    assert decision.enabled == (is_overruled or not (is_pausable or graph))
    assert (f"{LOCAL}='1'" in caplog.text) == bool(caplog.text) == is_overruled


def test_a_launcher_can_tell_that_there_is_one_rank(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert configure_graph_registration(pausable_pool=False, off_if_multi_rank=True).enabled


@pytest.mark.parametrize(
    "options", [{"pausable_pool": "no"}, {"off_if_multi_rank": 1}, {"world_size": 0}]
)
def test_bad_arguments_change_nothing(options):
    with refused(f"{next(iter(options))} of the NCCL policy"):
        configure_graph_registration(**{"pausable_pool": True, **options})
    assert NAME not in os.environ


@pytest.mark.cuda
def test_nccl_takes_the_same_home_folder(run, tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_BUFFSIZE=1048576\n")
    env = {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "ENV",
        "NCCL_DEBUG_FILE": f"{tmp_path}/%p.log",
    }

    @run(2, backend="nccl", env=env)
    def sources(me):
        return variables.read("NCCL_BUFFSIZE").source

    told = "".join(path.read_text() for path in tmp_path.glob("*.log"))
    assert ("NCCL_BUFFSIZE set by environment to 1048576" in told) == (sources[0] is not None)


@pytest.mark.cuda
@pytest.mark.parametrize(("text", "number"), [("true", int(REJECTS_WORDS)), ("0x10", 16)])
def test_nccl_reads_the_file_as_we_do(run, text, number, files, tmp_path):
    files["chosen"].write_text(f"# {NAME}=7\n{NAME}={text}\n{NAME}=9\n")
    log = {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "ENV",
        "NCCL_DEBUG_FILE": f"{tmp_path}/%p.log",
    }

    # Without local registration, NCCL reads the variable even for a small collective.
    env = {"NCCL_CONF_FILE": str(files["chosen"]), "NCCL_LOCAL_REGISTER": "0", **log}

    @run(2, backend="nccl", env=env)
    def decisions(me):
        with session(me, disposable=True) as boot:
            capture_sum(me, boot)
        return configure_graph_registration(pausable_pool=False).enabled

    assert decisions == [bool(number)] * 2
    first, second = (path.read_text() for path in tmp_path.glob("*.log"))
    told = f"{NAME} set by environment to {number}."
    if text == "true" and REJECTS_WORDS:
        told = f"Invalid value true for {NAME}, using default 1."
    assert told in first and told in second, first


@pytest.mark.cuda
@pytest.mark.parametrize("when", ["connected", "captured", "connected without local registration"])
def test_a_late_call_says_so(run, when):
    @run(2, backend="nccl", env={"NCCL_LOCAL_REGISTER": "0"} if "without" in when else {})
    def decisions(me):
        dist.all_reduce(torch.ones(1, device=me.device))
        if when == "captured":
            with session(me, disposable=True) as boot:
                capture_sum(me, boot)
        decision = configure_graph_registration(pausable_pool=True)
        return decision.enabled, decision.reason

    for is_enabled, reason in decisions:
        assert is_enabled == (when != "connected" or _torch_compat.is_nccl2_the_default())
        assert ("too late to change" if is_enabled else "too late if") in reason
