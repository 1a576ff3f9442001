"""A digest of all that a checkpoint's output depends on, wherever its folder lies."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mtp_jax.checkpoint.contents import weight_files
from mtp_jax.checkpoint.folder import SETTINGS, find_folder


def fingerprint(model: str | os.PathLike[str] | None, *, weights: bool = True) -> str:
    """Every byte is read, since a fine-tuned copy differs in nothing else."""
    folder = find_folder(model, weights=weights)
    files = [file for name in SETTINGS if (file := folder / name).is_file()]
    with ThreadPoolExecutor(8) as pool:
        digests = pool.map(_digest, files + (weight_files(folder) if weights else []))
        return hashlib.sha256(b"".join(digests)).hexdigest()


def _digest(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
