"""JAX's threads do not survive `fork`, so a child process that used them would wait for ever."""

import os

_first_process: int | None = None


def require_not_forked() -> None:
    """Raise an error if the first call of this was made in another process."""
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        raise RuntimeError(
            "an LLM cannot run in a process that was forked after one was made; start processes "
            'with the "spawn" method, as in multiprocessing.get_context("spawn")'
        )
