"""How a batch is doing: a bar in a terminal, and elsewhere a line a minute."""

import sys
import time
from dataclasses import replace
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mtp_jax.batch.journal import Journal
from mtp_jax.batch.tasks import Work


class Meter:
    """Its clock starts at the first answer, so that loading does not count."""

    def __init__(self, total: int, earlier: Journal) -> None:
        self.total = total
        self.resumed = earlier.rows
        self.work = Work(rows=earlier.rows, failed=earlier.failed, cut_off=earlier.cut_off)
        self._first: tuple[float, Work] | None = None
        self._now = self._shown = time.monotonic()
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("Starting", total=total, completed=earlier.rows)

    def __enter__(self) -> None:
        self._bar.start()

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def add(self, work: Work) -> None:
        self.work.add(replace(work, lines=bytearray()))
        self._now = time.monotonic()
        self._first = self._first or (self._now, replace(self.work))
        if self._now - self._shown > (60 if self._bar.disable else 0.2):
            self._shown = self._now
            self._bar.update(self._task, completed=self.work.rows, description=str(self))
            if self._bar.disable:
                print(self, file=sys.stderr, flush=True)

    def __str__(self) -> str:
        work = self.work
        start, first = self._first or (self._now, self.work)
        parts = [f"{work.rows:,} of {self.total:,} rows"]
        seconds = self._now - start
        if work.tokens > first.tokens and seconds:
            parts.append(f"{(work.tokens - first.tokens) / seconds:,.0f} tokens/s")
        if work.drafted:
            parts.append(f"{work.accepted / work.drafted:.0%} of drafts accepted")
        if first.rows < work.rows < self.total:
            left = (self.total - work.rows) * seconds / (work.rows - first.rows)
            parts.append(f"{timedelta(seconds=round(left))} left")
        return ", ".join(parts)
