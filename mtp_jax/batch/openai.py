"""A line of an OpenAI batch, answered as the server would, less what varies from run to run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mtp_jax import LLM
from mtp_jax.batch.job import Job, Row
from mtp_jax.batch.lines import json_lines
from mtp_jax.batch.tasks import Task, Work
from mtp_jax.errors import InputError
from mtp_serve import jobs, schema
from mtp_serve.chat_answer import ChatAnswer
from mtp_serve.errors import ApiError, invalid_body
from mtp_serve.text_answer import TextAnswer

_CHAT = "/v1/chat/completions"
_TEXT = "/v1/completions"


class OpenAiAnswerer:
    def __init__(self, llm: LLM, job: Job) -> None:
        llm.get_default_sampling_params()  # A bad generation config is no row's fault.
        self._llm = llm
        self._flags = job.sampling
        self._model = Path(job.engine.get("model") or "demo").resolve().name
        self._reader = jobs.Reader(llm, [self._model], job.chat_template_kwargs)

    def __call__(self, row: Row) -> Task:
        answer: type[ChatAnswer | TextAnswer]
        name = f"{row.seed:014x}"
        line: dict[str, Any] = {
            "id": f"batch_req_{name}",
            "custom_id": row.columns.get("custom_id"),
        }
        try:
            with jobs.refusing():
                body = self._body(row)
                if isinstance(body, schema.Chat):
                    asked = self._reader.chat(body)
                    answer = ChatAnswer
                else:
                    asked = self._reader.completion(body)
                    answer = TextAnswer
                results = yield [(one.prompt, one.params) for one in asked]
            reply = answer(body, self._model, self._llm).whole(results)
        except ApiError as error:
            line["response"] = {"status_code": error.status, "request_id": name, "body": error.body}
            code = "invalid_request" if error.status < 500 else "server_error"
            about = {"message": error.message, "param": error.param, "line": row.line}
            return Work(json_lines([line | {"error": {"code": code, **about}}]), rows=1, failed=1)
        reply |= {"id": f"{answer.prefix}-{name}", "created": 0}
        del reply["usage"]["prompt_tokens_details"]  # Cache hits depend on the schedule.
        line["response"] = {"status_code": 200, "request_id": name, "body": reply}
        cut_off = sum(choice["finish_reason"] == "length" for choice in reply["choices"])
        return Work(json_lines([line | {"error": None}]), rows=1, cut_off=cut_off)

    def _body(self, row: Row) -> Any:
        if row.fault:
            raise InputError(row.fault)
        method, url, body = (row.columns.get(name) for name in ("method", "url", "body"))
        if not isinstance(row.columns.get("custom_id"), str | int) or not isinstance(body, Mapping):
            raise InputError("a line of an OpenAI batch needs a custom_id and a body")
        url = url or (_CHAT if "messages" in body else _TEXT)
        if method not in (None, "POST") or url not in (_CHAT, _TEXT):
            raise InputError(f"only a POST to {_CHAT} or {_TEXT} is answered, not {method} {url}")
        if body.get("stream"):
            raise ApiError(400, "a batch cannot stream", "stream")
        usual = {**self._flags, "seed": row.seed}
        if url == _CHAT and "logprobs" in usual and body.get("logprobs") is not False:
            usual |= {"logprobs": True, "top_logprobs": usual["logprobs"]}
        given = {name: value for name, value in body.items() if value is not None}
        try:
            return (schema.Chat if url == _CHAT else schema.Completion).model_validate(
                usual | given
            )
        except ValidationError as error:
            raise invalid_body([x | {"loc": ("body", *x["loc"])} for x in error.errors()]) from None
