"""Running checks in child processes.

A failed Mosaic launch aborts its process, a CUDA error spoils it, and a kernel can hang. None of
these may hide the other results. Processes also let programs be lowered side by side, which is
Python's work and so gains nothing from threads.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from mtp_jax.engine.memory.devices import set_gpu_memory
from mtp_jax.engine.programs.jitted import use_compilation_cache
from mtp_jax.tools.doctor.result import LOG_CHARACTERS, Result, crashed


@dataclass(frozen=True)
class Task:
    """`run` is pickled. What it yields goes to the parent, but a str replaces `subject`."""

    check: str
    subject: str
    run: Callable[[], Iterable[Any]]
    timeout: float = 300  # Seconds in which it must yield something or end.


@dataclass(frozen=True)
class Stage:
    """Tasks that may share the machine. They start in order."""

    tasks: Sequence[Task]
    workers: int = 1
    gpu_share: float | None = None  # Of each card's memory, for each worker. None leaves it alone.


def run_stage(stage: Stage) -> Iterator[Any]:
    """What the tasks yield, as it comes. A task that raises, crashes or hangs gives a failure."""
    waiting = deque(stage.tasks)
    busy: list[_Worker] = []
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        while waiting or busy:
            while waiting and len(busy) < stage.workers:
                busy.append(_Worker(stage.gpu_share, folder / f"{len(waiting)}.log"))
                cleanup.callback(busy[-1].stop)
                busy[-1].begin(waiting.popleft())
            wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                yield from worker.collect()
                if worker.task is None and waiting and worker.reusable:
                    worker.begin(waiting.popleft())
                elif worker.task is None:
                    worker.stop()
                    busy.remove(worker)


class _Worker:
    """It takes one task after another, until one fails."""

    def __init__(self, gpu_share: float | None, log: Path) -> None:
        context = multiprocessing.get_context("spawn")  # JAX does not survive a fork.
        self.connection, theirs = context.Pipe()
        self.task: Task | None = None
        self.reusable = True
        self._log = log
        self._heard = time.monotonic()
        log.touch()
        self._process = context.Process(target=_serve, args=(theirs, gpu_share, log), daemon=True)
        self._process.start()
        theirs.close()

    def begin(self, task: Task) -> None:
        self.task = task
        self._heard = time.monotonic()
        with suppress(ConnectionError):  # If it has died, `collect` says so.
            self.connection.send(task)

    def collect(self) -> Iterator[Any]:
        """What has come so far. `task` is None once that has ended."""
        while self.task and self.connection.poll():
            self._heard = time.monotonic()
            try:
                message = self.connection.recv()
            except (EOFError, ConnectionError):
                yield self._lost(self.task, f"its process ended with {self._ending()}")
                return
            if message is None:
                self.task = None
            elif isinstance(message, str):
                self.task = replace(self.task, subject=message)
            elif isinstance(message, Warning):
                warnings.warn(message, stacklevel=1)
            else:
                self.reusable &= not (isinstance(message, Result) and message.status == "FAILED")
                yield message
        if self.task and time.monotonic() - self._heard > self.task.timeout:
            yield self._lost(self.task, f"it gave no answer in {self.task.timeout:g} seconds")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()

    def _ending(self) -> str:
        self._process.join()
        code = self._process.exitcode or 0
        return signal.Signals(-code).name if code < 0 else f"exit code {code}"

    def _lost(self, task: Task, cause: str) -> Result:
        self.task = None
        self.reusable = False
        log = self._log.read_text(errors="replace").strip()[-LOG_CHARACTERS:]
        detail = f"{cause}: {log.splitlines()[-1]:.300}" if log else cause
        return Result(task.check, task.subject, "FAILED", detail, log=log)


def _serve(connection: Connection, gpu_share: float | None, log: Path) -> None:
    with log.open("ab") as stream:
        os.dup2(stream.fileno(), sys.stderr.fileno())
    warnings.showwarning = lambda message, *_: connection.send(UserWarning(str(message)))
    if gpu_share is not None:
        set_gpu_memory(gpu_share)
    use_compilation_cache()
    while True:
        task = connection.recv()
        subject = task.subject
        try:
            for message in task.run():
                subject = message if isinstance(message, str) else subject
                connection.send(message)
        except Exception as error:  # Whatever it is, it is a finding.
            connection.send(crashed(task.check, subject, error))
        connection.send(None)
