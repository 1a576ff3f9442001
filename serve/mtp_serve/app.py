"""The routes, and the response to each kind of error."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from mtp_jax import __version__
from mtp_serve import schema
from mtp_serve.answers import Answer
from mtp_serve.chat_answer import ChatAnswer
from mtp_serve.errors import ApiError, ErrorBody, internal_error, invalid_body
from mtp_serve.jobs import RequestReader
from mtp_serve.metrics import Metrics
from mtp_serve.middleware import AuthAndSizeLimit
from mtp_serve.responses import GenerationResponse, error_response, json_response
from mtp_serve.text_answer import TextAnswer
from mtp_serve.worker import PendingRequest, Worker


def build_app(
    reader: RequestReader, worker: Worker, metrics: Metrics, keys: Sequence[str]
) -> FastAPI:
    app = FastAPI(
        title="mtp-jax",
        version=__version__,
        docs_url=None,  # Its page would load scripts from another site.
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}, 503: {"model": ErrorBody}},
        exception_handlers=dict.fromkeys(
            [ApiError, RequestValidationError, HTTPException], _handle_error
        ),
    )
    app.add_exception_handler(Exception, _handle_bug)
    app.add_middleware(AuthAndSizeLimit, keys=keys)
    llm = reader.llm
    name = reader.names[0]
    started = int(time.time())

    async def read(method: Callable[[Any], Any], body: schema.Body, samples: int = 0) -> Any:
        """Run one of the reader's methods, if the engine can take `samples` more samples."""
        reader.check_model(body)
        worker.check(samples)
        return await asyncio.to_thread(method, body)  # A long text would hold up other streams.

    async def generate(method: Callable[[Any], Any], body: Any, answer: Answer) -> Response:
        arrived = time.monotonic()
        jobs = await read(method, body, body.n)
        request = PendingRequest(answer.id, jobs, body.stream, arrived)
        return GenerationResponse(worker, request, answer)

    @app.post("/v1/completions")
    async def completions(body: schema.Completion) -> Response:
        return await generate(reader.completion, body, TextAnswer(body, name, llm))

    @app.post("/v1/chat/completions")
    async def chat_completions(body: schema.Chat) -> Response:
        return await generate(reader.chat, body, ChatAnswer(body, name, llm))

    @app.post("/tokenize")
    async def tokenize(body: schema.Tokenize) -> Response:
        return json_response(await read(reader.tokenize, body))

    @app.post("/detokenize")
    async def detokenize(body: schema.Detokenize) -> Response:
        return json_response(await read(reader.detokenize, body))

    @app.get("/v1/models")
    async def models() -> Response:
        worker.check()
        about = {"object": "model", "created": started, "owned_by": "mtp-jax"}
        about["max_model_len"] = llm.max_model_len
        listed = [{"id": alias, **about} for alias in reader.names]
        return json_response({"object": "list", "data": listed})

    @app.get("/health")
    async def health() -> Response:
        worker.check()
        return json_response({"status": "ready"})

    @app.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _handle_bug(_: Request, error: Exception) -> Response:
    """Starlette raises the error again afterwards, and Uvicorn then logs its traceback."""
    return error_response(internal_error(error))


async def _handle_error(_: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):
        return error_response(invalid_body(error.errors()))
    if isinstance(error, ApiError):
        return error_response(error)
    cause = "the body cannot be read as JSON" if error.status_code == 400 else error.detail
    response = error_response(ApiError(error.status_code, cause))
    response.headers.update(error.headers or {})
    return response
