"""Runs checks in worker processes.

A failed Mosaic launch aborts its process, a CUDA error leaves it unusable, and a kernel can hang.
None of these may hide the results of the other checks. Processes also lower programs in parallel,
which threads cannot do, because lowering runs in Python.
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

from mtp_jax.engine.disk_cache import use_compilation_cache
from mtp_jax.engine.memory.devices import set_gpu_memory
from mtp_jax.tools.doctor.result import Result, failure_from

_LOG_CHARACTERS = 4000


@dataclass(frozen=True)
class Task:
    """One check for a worker to run.

    `run` is pickled and called in the worker, and what it yields is passed to the parent. A str is
    the exception: it replaces `subject`, so that a later crash is reported under the right name.
    """

    check: str
    subject: str
    run: Callable[[], Iterable[Any]]
    timeout: float = 300  # The task is stopped if it yields nothing for this many seconds.


@dataclass(frozen=True)
class Stage:
    """Tasks that may run at the same time, in up to `workers` processes. They start in order."""

    tasks: Sequence[Task]
    workers: int = 1
    gpu_fraction: float | None = None  # Of each GPU's memory, per worker. None sets no limit here.


def run_stage(stage: Stage) -> Iterator[Any]:
    """Yield the tasks' messages as they arrive, and a failure if one raises, crashes or hangs."""
    waiting = deque(stage.tasks)
    busy: list[_Worker] = []
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        while waiting or busy:
            while waiting and len(busy) < stage.workers:
                worker = _Worker(stage.gpu_fraction, folder / f"{len(waiting)}.log")
                cleanup.callback(worker.stop)
                worker.begin(waiting.popleft())
                busy.append(worker)
            wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                yield from worker.collect()
                if worker.task is not None:
                    continue
                if waiting and worker.reusable:
                    worker.begin(waiting.popleft())
                else:
                    worker.stop()
                    busy.remove(worker)


class _Worker:
    """The parent's handle on a worker process. A process in which a task failed is not reused."""

    def __init__(self, gpu_fraction: float | None, log: Path) -> None:
        context = multiprocessing.get_context("spawn")  # JAX does not survive a fork.
        self.connection, child_end = context.Pipe()
        self.task: Task | None = None
        self.reusable = True
        self._log = log
        self._last_message_time = time.monotonic()
        log.touch()
        self._process = context.Process(
            target=_worker_main, args=(child_end, gpu_fraction, log), daemon=True
        )
        self._process.start()
        child_end.close()

    def begin(self, task: Task) -> None:
        self.task = task
        self._last_message_time = time.monotonic()
        with suppress(ConnectionError):  # If the process has died, `collect` reports it.
            self.connection.send(task)

    def collect(self) -> Iterator[Any]:
        """Yield the messages that have arrived so far, and set `task` to None if it has ended."""
        while self.task and self.connection.poll():
            self._last_message_time = time.monotonic()
            try:
                message = self.connection.recv()
            except (EOFError, ConnectionError):
                yield self._abandon(self.task, f"its process ended with {self._exit_status()}")
                return
            if message is None:
                self.task = None
            elif isinstance(message, str):
                self.task = replace(self.task, subject=message)
            elif isinstance(message, Warning):
                warnings.warn(message, stacklevel=1)
            else:
                if isinstance(message, Result) and message.status == "FAILED":
                    self.reusable = False
                yield message
        if self.task and time.monotonic() - self._last_message_time > self.task.timeout:
            yield self._abandon(self.task, f"it gave no answer in {self.task.timeout:g} seconds")

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()

    def _exit_status(self) -> str:
        self._process.join()
        code = self._process.exitcode or 0
        return signal.Signals(-code).name if code < 0 else f"exit code {code}"

    def _abandon(self, task: Task, cause: str) -> Result:
        """Give up on a task whose process died or hung, and report the end of its output."""
        self.task = None
        self.reusable = False
        log = self._log.read_text(errors="replace").strip()[-_LOG_CHARACTERS:]
        detail = f"{cause}: {log.splitlines()[-1]:.300}" if log else cause
        return Result(task.check, task.subject, "FAILED", detail, log=log)


def _worker_main(connection: Connection, gpu_fraction: float | None, log: Path) -> None:
    """Run the tasks that the parent sends, until it kills this process. None ends each task."""
    with log.open("ab") as stream:
        os.dup2(stream.fileno(), sys.stderr.fileno())
    warnings.showwarning = lambda message, *_: connection.send(UserWarning(str(message)))
    if gpu_fraction is not None:
        set_gpu_memory(gpu_fraction)
    use_compilation_cache()
    while True:
        task = connection.recv()
        subject = task.subject
        try:
            for message in task.run():
                if isinstance(message, str):
                    subject = message
                connection.send(message)
        except Exception as error:  # The parent reports it as a failed check, with its traceback.
            connection.send(failure_from(task.check, subject, error))
        connection.send(None)
