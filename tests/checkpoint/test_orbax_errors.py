"""When one of Orbax's reads or writes fails, none of the others is left running.

An abandoned one prints a traceback if it fails before the process ends, which is a race. These
tests hold one array back, and look for the abandoned task itself.
"""

import asyncio
import gc

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint._src import asyncio_utils

from mtp_jax.checkpoint import orbax
from mtp_jax.checkpoint.orbax_errors import fail_cleanly, writing
from mtp_jax.errors import CheckpointError, InputError
from mtp_jax.training import trainer
from testkit.full_disk import files_limited_to

RUN_SYNC = asyncio_utils.run_sync
ARRAYS = {f"w{at}": np.random.default_rng(at).random(9999, np.float32) for at in range(40)}


@pytest.fixture
def straggler(monkeypatch):
    """The last array starts late. Otherwise all might fail before Orbax sees the first error."""
    gather = asyncio.gather

    async def late(work):
        await asyncio.sleep(0.3)
        return await work

    def gather_with_one_late(*work, **options):
        if len(work) == len(ARRAYS):
            work = *work[:-1], late(work[-1])
        return gather(*work, **options)

    monkeypatch.setattr(asyncio, "gather", gather_with_one_late)


@pytest.fixture
def abandoned(monkeypatch, caplog, straggler):
    """Gives a function that lists the tasks left on closed event loops, and what was logged."""
    tasks = []
    close = asyncio.SelectorEventLoop.close

    def record_and_close(loop):
        tasks.extend(asyncio.all_tasks(loop))
        close(loop)

    def found():
        gc.collect()  # A task logs its unseen error when it is freed.
        return tasks + [x.message for x in caplog.records if x.levelname != "INFO"]

    # Each path must install the wrapper itself, and not rely on an earlier test's.
    monkeypatch.setattr(asyncio_utils, "run_sync", RUN_SYNC)
    fail_cleanly.cache_clear()
    gc.collect()
    caplog.clear()
    monkeypatch.setattr(asyncio.SelectorEventLoop, "close", record_and_close)
    yield found
    fail_cleanly.cache_clear()


@pytest.fixture
def manager(tmp_path):
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False)
    with ocp.CheckpointManager(tmp_path, options=options) as opened:
        yield opened


@pytest.fixture
def state():
    return {name: jnp.asarray(array) for name, array in ARRAYS.items()}


def cut_the_arrays_short(folder):
    for file in folder.rglob("d/*"):
        if file.stat().st_size > 30_000:
            file.write_bytes(file.read_bytes()[:9])


def test_a_failed_conversion(tmp_path, abandoned):
    with (
        ocp.PyTreeCheckpointer() as writer,
        files_limited_to(30_000),
        pytest.raises(OSError, match="File too large"),
        writing(tmp_path, 0),
    ):
        writer.save(tmp_path / "part", ARRAYS)
    assert not abandoned()


def test_a_failed_save_of_a_training_run(manager, state, tmp_path, abandoned):
    with files_limited_to(30_000), pytest.raises(OSError, match="File too large"):
        trainer._save(manager, 1, state)
    assert not abandoned()
    assert not list(tmp_path.iterdir())


def test_a_damaged_model(tmp_path, abandoned):
    with ocp.PyTreeCheckpointer() as writer:
        writer.save(tmp_path / "part", ARRAYS)
    cut_the_arrays_short(tmp_path)
    with pytest.raises(CheckpointError, match="is damaged"):
        orbax._restore(tmp_path / "part")
    assert not abandoned()


def test_a_damaged_training_run(manager, state, tmp_path, abandoned):
    manager.save(1, args=ocp.args.StandardSave(state))
    cut_the_arrays_short(tmp_path)
    with pytest.raises(InputError, match="is damaged"):
        trainer._restore(manager, 1, state)
    assert not abandoned()
