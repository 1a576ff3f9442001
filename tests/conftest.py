import os
import random
import secrets
from functools import cache
from pathlib import Path

# Workers, and the processes that tests start, share compiled programs through this folder.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache" / "programs")
os.environ["OMP_NUM_THREADS"] = "1"  # The workers keep every core busy.

from testkit import shapes

shapes.install()

import jax
import pytest
from hypothesis import settings

from mtp_jax import verify
from mtp_jax.cli.main import main
from mtp_jax.engine.options import Options
from mtp_jax.oracle.inputs.files import read_records
from mtp_jax.oracle.inputs.outputs import Reader
from mtp_jax.utils import progress
from testkit.rig import Rig
from testkit.serving import Served, write_speaker
from testkit.tiny import CONFIGS, FP8_CONFIG, quantised, random_tensors, write_checkpoint

SLICES = 50
jax.config.update("jax_num_cpu_devices", 8)
progress.SECONDS_BETWEEN_LINES = 1e6  # How long a command takes must not change what it writes.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A request with no seed is given a random one. Each test gets the same ones in every run."""
    secrets.randbits = random.Random(item.name).getrandbits


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each takes hundreds of memory maps, and XLA crashes at Linux's usual limit of 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 50_000:
        jax.clear_caches()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From a name in CONFIGS to its folder. `name.fp8` is quantised; `name.meant` its values."""

    @cache
    def folder(kind):
        name, _, form = kind.partition(".")
        published = CONFIGS[name]
        tensors = None
        if form:
            tensors = quantised(random_tensors(published))[form == "meant"]
        published = published | FP8_CONFIG if form == "fp8" else published
        return write_checkpoint(tmp_path_factory.mktemp(name), published, tensors)

    return folder


@pytest.fixture(scope="session")
def rigs(checkpoint):
    """Two of them run XLA's forms, so that each model and each type meets both sets of kernels."""
    plain = {("qwen3_next", "bfloat16"), ("qwen3_5", "float32")}

    @cache
    def made(kind, dtype):
        return Rig(
            checkpoint(kind), dtype=dtype, kernels="xla" if (kind, dtype) in plain else "auto"
        )

    return made


@pytest.fixture
def rig(rigs):
    """A tiny Qwen3-Next in float32, where no rounding hides a small fault."""
    shared = rigs("qwen3_next", "float32")
    shared.reset()
    return shared


@pytest.fixture(scope="session")
def speaker(rigs, tmp_path_factory):
    """It has the shapes of `rig`, and so shares its programs."""
    return Rig(write_speaker(tmp_path_factory.mktemp("speaker")), dtype="float32")


@pytest.fixture
def served(speaker):
    """A server on loopback, with two drafts and four slots."""
    with Served(speaker) as server:
        yield server


@pytest.fixture
def padded(monkeypatch):
    """Every engine pads its steps to the largest size, and so needs only one of each program."""
    monkeypatch.setattr("mtp_jax.engine.runner.bucket", lambda count, most: most)


@pytest.fixture
def lowering_audit():
    """Every kernel that the test lowers for a card must be free of the faults in `lowering`."""
    pytest.importorskip("jax_plugins", reason="needs the `deviceless` extra")
    from testkit.lowering import audited

    with audited() as audit:
        yield audit
    assert not audit.faults


@pytest.fixture
def run(capsys):
    """The command: from its arguments to its exit code, output and errors."""

    def call(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return stopped.value.code, *capsys.readouterr()

    return call


def pytest_addoption(parser):
    parser.addoption(
        "--slice", type=int, help=f"Of the thorough tests, keep this one of {SLICES} slices."
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if (chosen := config.getoption("slice")) is not None:
        thorough = [item for item in items if item.get_closest_marker("thorough")]
        others = set(thorough) - set(thorough[chosen % SLICES :: SLICES])
        items[:] = [item for item in items if item not in others]
    for item in items:
        if item.get_closest_marker("thorough") and item.get_closest_marker("slow"):
            raise pytest.UsageError(f"{item.nodeid} is both slow and thorough")
        if "lowering_audit" in item.fixturenames:
            item.add_marker(pytest.mark.hopper)
        # Tests of one rig go to one worker, or both workers would compile its programs.
        if "rigs" in item.fixturenames:
            given = item.callspec.params if hasattr(item, "callspec") else {}
            rig = given.get("kind", "qwen3_next"), given.get("dtype", "float32")
            item.add_marker(pytest.mark.xdist_group("-".join(rig)))


@pytest.fixture
def llm(rig):
    """The rig's model with two drafts, as an engine for the oracle to judge."""
    rig.reset(k=2, blocks=8, snapshots=16)
    with rig.runner.padded():
        yield rig.llm


@pytest.fixture
def judge(rig):
    def call(rows, claim="float32", **settings):
        return verify(rows, rig.folder, engine_dtype=claim, **rig.sizes, **settings)

    return call


@pytest.fixture(scope="module")
def reader(checkpoint):
    return Reader(Options(checkpoint("qwen3_next")), {})


@pytest.fixture
def read(reader, tmp_path):
    def call(text, encoding="utf-8"):
        (tmp_path / "file").write_bytes(text.encode(encoding))
        return reader.outputs(read_records(tmp_path / "file"))[0]

    return call
