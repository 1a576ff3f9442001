"""Where compiled code is kept between runs."""

import os
from contextlib import suppress
from pathlib import Path


def cache_folder() -> Path | None:
    """None if the user has no home to write to."""
    with suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtp-jax"
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return None
