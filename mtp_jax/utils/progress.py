"""Progress on standard error: a bar in a terminal, and elsewhere a plain line now and then."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from rich.console import Console
from rich.progress import Progress

SECONDS_BETWEEN_LINES = 30.0


@contextmanager
def progress_bar(label: str, total: int, *, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives the function that advances the bar."""
    console = Console(stderr=True)
    if not (shown and console.is_terminal):
        with progress_lines(label, total, shown=shown) as advance:
            yield advance
        return
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task(label, total=total))


@contextmanager
def progress_lines(
    label: str, total: int, *, shown: bool = True
) -> Iterator[Callable[[int], None]]:
    """A thread writes the lines, so that they go on while one piece of work takes minutes."""
    done = 0
    began = time.monotonic()
    finished = threading.Event()

    def advance(count: int) -> None:
        nonlocal done
        done += count

    def write() -> None:
        while not finished.wait(SECONDS_BETWEEN_LINES):
            elapsed = timedelta(seconds=round(time.monotonic() - began))
            line = f"mtp-jax: {label}: {done / max(total, 1):.0%} after {elapsed}"
            print(line, file=sys.stderr, flush=True)

    if shown:
        threading.Thread(target=write, name="progress", daemon=True).start()
    try:
        yield advance
    finally:
        finished.set()
