"""A batch from its files to its end, on this machine or on Ray."""

import os
import platform
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import jax

from mtp_jax.batch.job import Job, rows, survey
from mtp_jax.batch.journal import Identity, Journal
from mtp_jax.batch.meter import Meter
from mtp_jax.batch.output import journal_path, open_output
from mtp_jax.batch.tasks import Work
from mtp_jax.batch.worker import Worker
from mtp_jax.errors import InputError, missing_extra
from mtp_jax.records.layout import Layout


@dataclass(frozen=True)
class Cluster:
    address: str
    replicas: int | None


def check_output(path: Path, source: Path) -> None:
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise InputError(f"the output must be a plain file, so that a run can resume; not {path}")
    if path.suffix.lower() in (".gz", ".csv", ".tsv", ".parquet"):
        raise InputError(f"the output is plain JSON Lines, so it cannot be named {path.name}")
    for file in (path, journal_path(path)):
        if file.exists() and source.exists() and file.samefile(source):
            raise InputError(f"{file} is the input, and would be written over")


def run_batch(layout: Layout, path: Path, job: Job, cluster: Cluster | None = None) -> Meter:
    """Begin the output at `path`, or go on with it."""
    stamp = _stamp(layout)
    found = survey(layout, job.prompt_column)
    job, model = replace(job, openai=found.openai), job.model_digest()
    if job.openai and (job.chat or job.system or job.prompt_column):
        raise InputError("--chat, --system and --prompt-column do not apply to an OpenAI batch")
    identity = Identity(layout.source.digest(), model, job.settings | {"format": layout.format})
    installation = f"jax {jax.__version__}, {platform.machine()}"
    with open_output(path, Journal(identity, installation)) as output:
        journal = output.journal
        if journal.context:
            job = replace(job, engine={**job.engine, "max_model_len": journal.context})
        meter = Meter(found.rows, journal)
        if journal.rows < found.rows:
            answers: Any = (
                _on_ray(layout, job, journal, found.rows, cluster)
                if cluster
                else _here(layout, job, journal)
            )
            with closing(answers), meter:
                for work in answers:
                    if work.rows and _stamp(layout) != stamp:
                        raise InputError(f"{layout.source} was changed while it was being read")
                    output.add(work)
                    meter.add(work)
    return meter


def _stamp(layout: Layout) -> tuple[int, int]:
    status = os.stat(layout.source.path)
    return status.st_size, status.st_mtime_ns


def _here(layout: Layout, job: Job, journal: Journal) -> Iterator[Work]:
    worker = Worker(job)
    journal.context = worker.llm.max_model_len
    yield from worker.answer(islice(rows(layout, job), journal.rows, None))


def _on_ray(
    layout: Layout, job: Job, journal: Journal, total: int, cluster: Cluster
) -> Iterator[Work]:
    try:
        from mtp_jax.batch.cluster import connected, run_on_ray
    except ImportError as error:
        raise missing_extra("--ray", "ray", error) from None
    if (model := job.engine.get("model")) and os.path.exists(path := os.path.expanduser(model)):
        job = replace(job, engine={**job.engine, "model": os.path.abspath(path)})
    layout = replace(layout, source=replace(layout.source, path=layout.source.path.resolve()))
    with connected(cluster.address):
        done = journal.rows
        yield from run_on_ray(layout, job, journal.identity.model, done, total, cluster.replicas)
