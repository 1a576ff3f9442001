"""An engine that answers a job's rows, in this process or as one of Ray's actors."""

from collections.abc import Iterable, Iterator

from mtp_jax import LLM
from mtp_jax.batch.answers import Answerer
from mtp_jax.batch.job import Job, Row
from mtp_jax.batch.openai import OpenAiAnswerer
from mtp_jax.batch.tasks import Work, run_tasks


class Worker:
    def __init__(self, job: Job) -> None:
        self.llm = LLM(**job.engine)
        self._answerer = (OpenAiAnswerer if job.openai else Answerer)(self.llm, job)

    def answer(self, rows: Iterable[Row]) -> Iterator[Work]:
        return run_tasks(self.llm, map(self._answerer, rows))
