"""Keeps compiled programs in the user's cache folder.

JAX writes an entry in place, and never replaces one. A kill or a full disk would leave a part of
one there for good. Nor does JAX check an entry, and loading a damaged one can end the process. JAX
has no public way to supply a cache, so this takes the place of its factory.
"""

import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache
from jax._src.lru_cache import LRUCache

from mtp_jax.utils.cache_folder import cache_folder

_DIGEST_BYTES = hashlib.sha256().digest_size


@cache
def use_compilation_cache() -> None:
    """If JAX was given another folder, or a limit on its size, that is left to JAX."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not (folder := cache_folder()):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    usual = compilation_cache.get_file_cache

    def file_cache(path: str) -> Any:
        is_ours = path == str(folder) and settings["jax_compilation_cache_max_size"] == -1
        return (AtomicCache(path, max_size=-1), path) if is_ours else usual(path)

    compilation_cache.get_file_cache = file_cache


class AtomicCache(LRUCache):
    """An entry appears whole or not at all, after its digest. A damaged one is dropped."""

    def get(self, key: str) -> bytes | None:
        try:
            stored = self._file(key).read_bytes()
        except FileNotFoundError:
            return None
        entry = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] == hashlib.sha256(entry).digest():
            return entry
        self._file(key).unlink(missing_ok=True)
        return None

    def put(self, key: str, value: bytes) -> None:
        with tempfile.TemporaryDirectory(dir=self.path) as work:
            written = Path(work, "entry")
            written.write_bytes(hashlib.sha256(value).digest() + value)
            os.replace(written, self._file(key))

    def _file(self, key: str) -> Path:
        """The name differs from JAX's own, so that JAX never reads the digest as a program."""
        return Path(self.path, f"{key}-program")
