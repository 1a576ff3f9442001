"""A digest of the files that decide a model's output, which does not depend on their location."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mtp_jax.checkpoint.contents import weight_files
from mtp_jax.checkpoint.folder import SETTINGS
from mtp_jax.checkpoint.gguf.names import is_gguf


def fingerprint(folder: Path, *, weights: bool = True) -> str:
    """Hash the settings and the weights in full, as a fine-tuned copy has the same headers."""
    files = [folder / name for name in SETTINGS if (folder / name).is_file()]
    if weights or is_gguf(folder):
        files += weight_files(folder)
    with ThreadPoolExecutor(8) as pool:
        digests = pool.map(_digest, files)
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _digest(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
