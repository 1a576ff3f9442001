"""Runs a batch from its input file to its output file, on this machine or on Ray."""

import os
import platform
import sys
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import jax
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from mtp_jax import __version__
from mtp_jax.batch.job import Job
from mtp_jax.batch.journal import Identity, Journal
from mtp_jax.batch.output import journal_path, open_output
from mtp_jax.batch.results import Results
from mtp_jax.batch.worker import Worker
from mtp_jax.errors import InputError, missing_extra
from mtp_jax.records.layout import Layout
from mtp_jax.records.rows import survey


class Meter:
    """Shows progress: as a bar in a terminal, and elsewhere as one line a minute.

    Its clock starts at the first step, so loading does not count.
    """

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


@dataclass(frozen=True)
class Cluster:
    """Where Ray is, and how many engines to run on it. None means as many as its GPUs allow."""

    address: str
    replicas: int | None


def check_output(path: Path, source: Path) -> None:
    """Refuse an output that could not be resumed, or that would overwrite the input."""
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise InputError(f"the output must be a plain file, so that a run can resume; not {path}")
    if path.suffix.lower() in (".gz", ".csv", ".tsv", ".parquet"):
        raise InputError(f"the output is plain JSON Lines, so it cannot be named {path.name}")
    for file in (path, journal_path(path)):
        if file.exists() and source.exists() and file.samefile(source):
            raise InputError(f"{file} is the input, and would be written over")


def run_batch(layout: Layout, path: Path, job: Job, cluster: Cluster | None = None) -> Meter:
    """Start the output at `path` or resume it, and return the final counts."""
    stamp = _stamp(layout)
    found = survey(layout, job.options.prompt_column)
    job = replace(job, openai=found.openai)
    model_digest = job.model_digest()
    if job.openai and (job.options.chat or job.options.system or job.options.prompt_column):
        raise InputError("--chat, --system and --prompt-column do not apply to an OpenAI batch")
    if job.openai and job.scores:
        raise InputError("--score does not apply to an OpenAI batch; use echo with max_tokens 0")
    settings = job.settings | {"format": layout.format}
    identity = Identity(layout.source.digest(), model_digest, settings)
    installation = f"jax {jax.__version__}, {platform.machine()}"
    with open_output(path, Journal(identity, installation, release=__version__)) as output:
        journal = output.journal
        if journal.context:
            job = replace(job, engine={**job.engine, "max_model_len": journal.context})
        meter = Meter(found.rows, journal)
        if journal.rows < found.rows:
            if cluster:
                answers = _run_on_ray(layout, job, journal, found.rows, cluster)
            else:
                answers = _run_locally(layout, job, journal)
            with closing(answers), meter:
                for results in answers:
                    if results.rows and _stamp(layout) != stamp:
                        raise InputError(f"{layout.source} was changed while it was being read")
                    output.add(results)
                    meter.add(results)
    return meter


def _stamp(layout: Layout) -> tuple[int, int]:
    """The input's size and modification time, which show whether it changes during the run."""
    status = os.stat(layout.source.path)
    return status.st_size, status.st_mtime_ns


def _run_locally(layout: Layout, job: Job, journal: Journal) -> Generator[Results, None, None]:
    worker = Worker(job)
    journal.context = worker.llm.max_model_len
    yield from worker.answer(job.rows(layout, skip=journal.rows))


def _run_on_ray(
    layout: Layout, job: Job, journal: Journal, total: int, cluster: Cluster
) -> Generator[Results, None, None]:
    try:
        from mtp_jax.batch.cluster import connected, run_on_ray
    except ImportError as error:
        raise missing_extra("--ray", "ray", error) from None
    # Ray's processes have another working directory, so they need absolute paths.
    model = os.path.expanduser(job.engine.get("model") or "")
    if os.path.exists(model):
        job = replace(job, engine={**job.engine, "model": os.path.abspath(model)})
    if template := job.settings.get("chat_template"):  # Its text, in place of its file.
        job = replace(job, engine={**job.engine, "chat_template": template})
    layout = replace(layout, source=replace(layout.source, path=layout.source.path.resolve()))
    with connected(cluster.address):
        yield from run_on_ray(
            layout, job, journal.identity.model, journal.rows, total, cluster.replicas
        )
