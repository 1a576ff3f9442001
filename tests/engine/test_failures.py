"""A fork, a full disk or a damaged cache gives a clear error or is repaired, and long jobs talk."""

import os
import queue
import re
import signal
import warnings

import pytest
from jax._src import compilation_cache
from jax._src.lru_cache import LRUCache

from mtp_jax import LLM
from mtp_jax.engine.disk_cache import AtomicCache, use_compilation_cache
from mtp_jax.utils import progress
from mtp_jax.utils.cache_folder import cache_folder
from testkit.full_disk import files_limited_to


@pytest.mark.parametrize("use", ["generate", "step", "make another"])
def test_using_an_llm_after_fork_names_spawn(rig, use):
    uses = {"generate": lambda: rig.llm.generate("a"), "step": rig.llm.step, "make another": LLM}
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        try:
            signal.alarm(20)
            uses[use]()
        except RuntimeError as error:
            os._exit(7 if "spawn" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_jax_uses_our_cache_in_our_folder(rig):
    cache, _ = compilation_cache.get_file_cache(str(cache_folder()))
    assert isinstance(cache, AtomicCache)


@pytest.mark.hopper
def test_the_newer_jax_does_too():
    use_compilation_cache()
    test_jax_uses_our_cache_in_our_folder(None)


def test_an_entry_that_is_cut_short_or_has_a_flipped_bit_is_replaced(tmp_path):
    """The entry is not compressed, since zstandard would not notice the damage either."""
    entry = bytes(range(40))
    cache = AtomicCache(str(tmp_path), max_size=-1)
    cache.put("key", entry)
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    flipped = [whole[:at] + bytes([byte ^ 1]) + whole[at + 1 :] for at, byte in enumerate(whole)]
    for damaged in [*flipped, *(whole[:size] for size in range(len(whole)))]:
        assert cache.get("key") == entry
        file.write_bytes(damaged)
        assert cache.get("key") is None
        cache.put("key", entry)
    assert LRUCache(str(tmp_path), max_size=-1).get("key") is None


def test_an_entry_that_cannot_be_written_leaves_nothing(tmp_path):
    with files_limited_to(100), pytest.raises(OSError, match="too large"):
        AtomicCache(str(tmp_path), max_size=-1).put("key", bytes(1000))
    assert not list(tmp_path.iterdir())


def test_a_long_job_writes_plain_lines_to_a_log(monkeypatch):
    lines = queue.SimpleQueue()
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    monkeypatch.setattr(progress, "print", lambda line, **_: lines.put(line), raising=False)
    with progress.progress_bar("Working", 4) as advance:
        advance(1)
        while "0%" in (line := lines.get(timeout=30)):
            pass
    assert re.fullmatch(r"mtp-jax: Working: 25% after 0:00:\d\d", line)
