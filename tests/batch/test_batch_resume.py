"""A batch that is broken off resumes to the same bytes, and leaves others' files alone."""

import errno
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import count, pairwise

import psutil
import pytest

from mtp_jax.batch import output
from mtp_jax.batch.journal import Identity, Journal
from mtp_jax.batch.results import Results
from mtp_jax.batch.run import Meter
from mtp_jax.errors import InputError
from mtp_jax.ops.native import build
from testkit.serving import until

FRESH = Journal(Identity("input", "model", {"seed": 0}), "here")
LINES = [b'{"row":%d}\n' % row for row in range(3)]


@pytest.fixture
def write(monkeypatch):
    """Writes the lines that are missing, saving each by itself."""
    monkeypatch.setattr(output, "_MAX_UNSAVED_BYTES", 0)

    def call(file, lines=LINES):
        with output.open_output(file, FRESH) as out:
            for line in lines[out.journal.rows :]:
                out.add(Results(bytearray(line), rows=1))
        return file.read_bytes()

    return call


def test_it_resumes_from_every_state_that_the_disk_passes_through(write, tmp_path, monkeypatch):
    states = []
    file = tmp_path / "out"
    journal = tmp_path / "out.resume"
    with monkeypatch.context() as patch:
        patch.setattr(
            os,
            "fsync",
            lambda _: states.append([x.exists() and x.read_bytes() for x in (file, journal)]),
        )
        whole = write(file)
    assert whole == b"".join(LINES)
    for (before, _), (after, saved) in pairwise(states):
        for size in range(len(before), len(after) + 1):
            for padding in (0, len(after) - size):  # A power cut may leave zeros.
                file.write_bytes(after[:size] + bytes(padding))
                journal.write_bytes(saved) if saved else journal.unlink()
                assert write(file) == whole


def test_a_full_disk_leaves_whole_rows(write, tmp_path, monkeypatch):
    for failing in range(9):
        file = tmp_path / str(failing)
        calls = count()

        def sync(_, failing=failing, calls=calls):
            if next(calls) >= failing:
                raise OSError(errno.ENOSPC, "No space left")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync)
            with pytest.raises(OSError, match="No space left; the same command resumes"):
                write(file)
        assert file.read_bytes() == b"".join(LINES[: failing // 3])
        assert write(file) == b"".join(LINES)


def test_a_journal_of_version_1_resumes(write, tmp_path):
    (tmp_path / "out").write_bytes(LINES[0] + LINES[1][:3])
    (tmp_path / "out.resume").write_bytes(
        b"mtp-jax batch journal, version 1\n"
        b'{"identity":{"input":"input","model":"model","settings":{"seed":0}},'
        b'"installation":"elsewhere","context":null,"size":10,"rows":2,"failed":0,"cut_off":0,'
        b'"digest":"34f1ab4dc16ad9b872df56f2d56c8ba6a25faf61a07428e14a99ddaf0531b26e"}\n' + LINES[1]
    )
    with pytest.warns(UserWarning, match="was begun on elsewhere"):
        assert write(tmp_path / "out") == b"".join(LINES)


def test_what_is_not_its_own_is_left_alone(write, tmp_path):
    file = tmp_path / "out"
    journal = tmp_path / "out.resume"
    begun = write(file, LINES[:2])
    saved = journal.read_bytes()
    for text, beside, cause in [
        (begun.replace(b"1", b"7"), saved, "has been changed"),
        (begun[:-1], saved, "has been changed"),
        (begun + b"my note", saved, "has been changed"),
        (begun, saved.replace(b"version 1", b"version 2"), "a later release"),
        (begun, saved[:-9], "damaged"),
        (b"", b"my curriculum vitae", "was not written by"),
        (begun, None, "no out.resume shows"),
    ]:
        file.write_bytes(text)
        journal.write_bytes(beside) if beside else journal.unlink()
        with pytest.raises(InputError, match=cause):
            write(file)
        assert (file.read_bytes(), journal.read_bytes() if beside else None) == (text, beside)


def test_two_runs_cannot_share_an_output(write, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with (
        output.open_output(tmp_path / "out", FRESH),
        pytest.raises(InputError, match="another run"),
    ):
        write(tmp_path / "link")


def prompts(file, rows):
    lines = ({"prompt": "ab" * (at % 90), "max_tokens": 2 + at * at % 23} for at in range(rows))
    file.write_text("\n".join(map(json.dumps, lines)))  # Each 90th is empty, and so fails.
    return file


@pytest.mark.usefixtures("padded")
def test_it_resumes_only_with_the_same_input_model_and_settings(
    rig, speaker, run, tmp_path, monkeypatch
):
    file = prompts(tmp_path / "in", 40)
    out = tmp_path / "out"
    assert run("batch", file, "-o", tmp_path / "whole", *rig.flags)[0] == 1
    whole = (tmp_path / "whole").read_bytes()
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # The limit would truncate it.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) - 9, limits[1]))
    try:
        code, _, err = run("batch", file, "-o", out, *rig.flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    begun = out.read_bytes()
    assert (code, "resumes" in err, whole.startswith(begun), begun[-1:]) == (2, True, True, b"\n")

    tuned = shutil.copytree(rig.folder, tmp_path / "tuned") / "model.safetensors"
    tuned.write_bytes(tuned.read_bytes()[:-2] + b"\1\1")
    for other, flags, cause in [
        (prompts(tmp_path / "other", 41), [], "another input"),
        (file, ["--model", tuned.parent], "another model"),
        (file, ["--model", speaker.folder], "another model"),
        (file, ["--seed", 1], "--seed 0, not 1"),
        (file, ["--top-k", 5], "--top-k unset, not 5"),
        (file, ["--dtype", "bfloat16"], "--dtype"),
        (file, ["--chat"], "--chat"),
    ]:
        code, _, err = run("batch", other, "-o", out, *rig.flags, *flags)
        assert (code, cause in err, out.read_bytes()) == (2, True, begun), err
    moved = shutil.copytree(rig.folder, tmp_path / "moved")
    flags = "--model", moved, "--num-speculative-tokens", 0
    assert run("batch", file, "-o", out, *rig.flags, *flags)[0] == 1
    assert out.read_bytes() == whole


@pytest.mark.usefixtures("padded")
def test_continuing_with_other_kernels_gets_one_warning(rig, run, tmp_path, monkeypatch):
    command = "batch", prompts(tmp_path / "in", 40), "-o", tmp_path / "out", *rig.flags

    def break_off(_, results):
        if results.rows:
            raise OSError("broken off")

    with monkeypatch.context() as patch:
        patch.setattr(Meter, "add", break_off)
        for _ in range(2):
            assert run(*command)[2] == "mtp-jax: error: broken off\n"
    monkeypatch.setattr(build, "instructions", lambda: ("others",))
    assert run(*command)[2].count("kernels on others, which may round differently") == 1


_PADDED = (
    "from mtp_jax.engine import runner; runner.bucket = lambda count, most: most;"
    "from mtp_jax.cli.main import main; main()"
)
_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_SETTINGS = os.environ | _LOOPBACK | {"JAX_NUM_CPU_DEVICES": "8"}


@contextmanager
def started(*arguments, code=_PADDED, settings=_SETTINGS):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, env=settings, stdin=subprocess.PIPE) as child:
        try:
            yield child
        finally:
            child.kill()


def await_growth(file, child):
    size = file.stat().st_size if file.exists() else 0
    until(lambda: child.poll() is not None or (file.exists() and file.stat().st_size > size), 600)
    assert child.poll() is None


@pytest.fixture(scope="module")
def unbroken(rigs, tmp_path_factory):
    """An input, and the bytes of its output."""
    folder = tmp_path_factory.mktemp("unbroken")
    file = prompts(folder / "in", 300)
    flags = rigs("qwen3_next", "float32").flags
    with started("batch", file, "-o", folder / "out", *flags) as child:
        assert child.wait(600) == 1
    return file, (folder / "out").read_bytes()


@pytest.mark.parametrize(
    "others",
    [
        pytest.param([[], ["--num-speculative-tokens", 0], []], marks=pytest.mark.slow),
        pytest.param(
            [["--max-num-seqs", 3], ["--num-speculative-tokens", 5], *[[]] * 6],
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_run_killed_at_random_moments_gives_the_same_bytes(rig, unbroken, tmp_path, others):
    file, whole = unbroken
    out = tmp_path / "out"
    rng = random.Random(0)
    for flags in others:
        with started("batch", file, "-o", out, *rig.flags, *flags) as child:
            await_growth(out, child)
            time.sleep(rng.uniform(0, 0.2))
        assert whole[:-1].startswith(out.read_bytes())
    with started("batch", file, "-o", out, *rig.flags) as child:
        assert child.wait(600) == 1
    assert out.read_bytes() == whole


_HEAD = """
import os, pathlib, sys, ray
from mtp_jax.batch.cluster import alone_on_loopback
os.environ["RAY_worker_niceness"] = "0"  # Or they starve beside the other tests.
with alone_on_loopback():
    about = ray.init("local", num_cpus=2, num_gpus=0, object_store_memory=200 << 20)
pathlib.Path(sys.argv[1]).write_text(about.address_info["address"])
sys.stdin.read()
"""


@pytest.mark.slow
def test_ray_gives_the_same_bytes_with_a_worker_killed(rig, unbroken, tmp_path):
    pytest.importorskip("ray", reason="needs the `ray` extra")
    file, whole = unbroken
    out = tmp_path / "out"
    named = tmp_path / "address"
    with started(named, code=_HEAD) as head:
        try:
            address = until(lambda: named.exists() and named.read_text(), 120)
            assert address.startswith("127.0.0.1:")

            def workers():
                children = psutil.Process(head.pid).children(recursive=True)
                return [x for x in children if "MapBatches(Replica)" in "".join(x.cmdline())]

            flags = *rig.flags, "--ray", address, "--replicas", 2
            with started("batch", file, "-o", out, *flags) as child:
                await_growth(out, child)
                victim, _ = workers()
                victim.kill()
                assert out.stat().st_size < len(whole) / 2
                assert child.wait(600) == 1
        finally:
            head.stdin.close()
            head.wait(60)
    assert out.read_bytes() == whole


# Every Python process that starts with this on its path notes, and refuses, any other host.
_GUARD = """
import os, sys
def guard(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1", os.uname().nodename):
        with open(os.environ["OTHER_HOSTS"], "a") as log:
            print(host, file=log)
        raise OSError("the test allows only loopback")
sys.addaudithook(guard)
open(os.environ["OTHER_HOSTS"], "a").close()
"""


@pytest.mark.slow
def test_a_local_ray_asks_for_no_other_host_and_gives_the_same_bytes(rig, run, tmp_path, padded):
    pytest.importorskip("ray", reason="needs the `ray` extra")
    (tmp_path / "sitecustomize.py").write_text(_GUARD)
    (tmp_path / "in.txt").write_text("a\nb\n")
    batch = "batch", tmp_path / "in.txt", "--max-tokens", 4, *rig.flags
    guarded = {"PYTHONPATH": str(tmp_path), "OTHER_HOSTS": str(tmp_path / "hosts")}
    settings = os.environ | guarded | {"JAX_NUM_CPU_DEVICES": "8", "RAY_worker_niceness": "0"}
    with started(*batch, "-o", tmp_path / "ray", "--ray", "local", settings=settings) as child:
        assert child.wait(600) == 0
    assert (tmp_path / "hosts").read_text() == ""
    assert run(*batch, "-o", tmp_path / "here")[0] == 0
    assert (tmp_path / "ray").read_bytes() == (tmp_path / "here").read_bytes()
