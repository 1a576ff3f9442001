"""An engine that answers a job's rows, in this process or inside one of Ray's actors."""

from collections.abc import Iterable, Iterator

from mtp_jax.batch.answers import Answerer
from mtp_jax.batch.job import Job
from mtp_jax.batch.openai import OpenAiAnswerer
from mtp_jax.batch.results import Results
from mtp_jax.batch.tasks import run_tasks
from mtp_jax.llm import LLM, engine_of
from mtp_jax.records.rows import Row


class Worker:
    def __init__(self, job: Job) -> None:
        self.llm = LLM(**job.engine)
        self._answerer = OpenAiAnswerer(self.llm, job) if job.openai else Answerer(self.llm, job)

    def answer(self, rows: Iterable[Row]) -> Iterator[Results]:
        return run_tasks(engine_of(self.llm), map(self._answerer.task, rows))
