"""An engine that answers a job's rows, in this process or inside one of Ray's actors."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mtp_jax.batch.answers import Answerer
from mtp_jax.batch.job import Job
from mtp_jax.batch.results import Results, json_lines
from mtp_jax.batch.scores import RowScorer
from mtp_jax.batch.tasks import Prompts, Task, run_tasks
from mtp_jax.engine.outputs import RequestOutput
from mtp_jax.llm import LLM, engine_of
from mtp_jax.records.rows import Row
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.sampling.structured import states_form
from mtp_serve.offline import ApiError, OfflineServer


class OpenAiAnswerer:
    """Answers a line of OpenAI's Batch API, as the server would answer its request."""

    def __init__(self, llm: LLM, job: Job) -> None:
        model_name = Path(job.engine.get("model") or "demo").resolve().name
        self._server = OfflineServer(llm, model_name, job.options.chat_template_kwargs)
        self._sampling = job.options.sampling

    def task(self, row: Row) -> Task:
        """A request that the server would refuse becomes an error line. A bug ends the run."""
        request_id = f"{row.seed:014x}"
        try:
            body = yield from self._response_body(row, request_id)
        except ApiError as error:
            details = {
                "code": "invalid_request" if error.status < 500 else "server_error",
                "message": error.message,
                "param": error.param,
                "line": row.line,
            }
            line = _line(row, request_id, error.status, error.body, details)
            return Results(line, rows=1, failed=1)
        cut_off = sum(choice["finish_reason"] == "length" for choice in body["choices"])
        return Results(_line(row, request_id, 200, body, None), rows=1, cut_off=cut_off)

    def _response_body(
        self, row: Row, request_id: str
    ) -> Generator[Prompts, list[RequestOutput], dict[str, Any]]:
        if row.fault:
            raise ApiError(400, row.fault)
        body = row.columns.get("body")
        if not isinstance(row.columns.get("custom_id"), str | int) or not isinstance(body, Mapping):
            raise ApiError(400, "a line of an OpenAI batch needs a custom_id and a body")
        defaults = {**self._sampling, "seed": row.seed}
        if states_form(body):
            defaults.pop("structured_outputs", None)
        return self._server.answer(
            row.columns.get("method"),
            row.columns.get("url"),
            body,
            defaults=defaults,
            request_id=request_id,
        )


def _line(
    row: Row, request_id: str, status: int, body: dict[str, Any], error: dict[str, Any] | None
) -> bytearray:
    line = {
        "id": f"batch_req_{request_id}",
        "custom_id": row.columns.get("custom_id"),
        "response": {"status_code": status, "request_id": request_id, "body": body},
        "error": error,
    }
    return json_lines([line])


class Worker:
    def __init__(self, job: Job) -> None:
        self.llm = LLM(**job.engine)
        self._job = job
        self._answerer = OpenAiAnswerer(self.llm, job) if job.openai else Answerer(self.llm, job)
        if form := job.options.sampling.get("structured_outputs"):  # Or every row would fail.
            params = SamplingParams(structured_outputs=form)
            self.llm.prepare_request("schema", {"prompt_token_ids": [0]}, params)

    def answer(self, rows: Iterable[Row]) -> Iterator[Results]:
        if self._job.scores:
            return RowScorer(self.llm, self._job).results(rows)
        return run_tasks(engine_of(self.llm), map(self._answerer.task, rows))
