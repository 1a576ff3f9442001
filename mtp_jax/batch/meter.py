"""Shows a batch's progress: as a bar in a terminal, and elsewhere as one line a minute."""

import sys
import time
from dataclasses import replace
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mtp_jax.batch.journal import Journal
from mtp_jax.batch.results import Results


class Meter:
    """Counts rows and tokens. Its clock starts at the first step, so loading does not count."""

    def __init__(self, total: int, earlier: Journal) -> None:
        self.total_rows = total
        self.resumed_rows = earlier.rows
        self.totals = Results(rows=earlier.rows, failed=earlier.failed, cut_off=earlier.cut_off)
        self._first: tuple[float, Results] | None = None
        self._now = time.monotonic()
        self._shown = self._now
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

    def add(self, results: Results) -> None:
        self.totals.add(replace(results, lines=bytearray()))
        self._now = time.monotonic()
        self._first = self._first or (self._now, replace(self.totals))
        interval = 60 if self._bar.disable else 0.2
        if self._now - self._shown > interval:
            self._shown = self._now
            self._bar.update(self._task, completed=self.totals.rows, description=str(self))
            if self._bar.disable:
                print(self, file=sys.stderr, flush=True)

    def __str__(self) -> str:
        totals = self.totals
        start, first = self._first or (self._now, self.totals)
        parts = [f"{totals.rows:,} of {self.total_rows:,} rows"]
        seconds = self._now - start
        if totals.tokens > first.tokens and seconds:
            parts.append(f"{(totals.tokens - first.tokens) / seconds:,.0f} tokens/s")
        if totals.drafted:
            parts.append(f"{totals.accepted / totals.drafted:.0%} of drafts accepted")
        if first.rows < totals.rows < self.total_rows:
            left = (self.total_rows - totals.rows) * seconds / (totals.rows - first.rows)
            parts.append(f"{timedelta(seconds=round(left))} left")
        return ", ".join(parts)
