"""The routes, and the response to each kind of error."""

import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, get_type_hints

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from mtp_jax import __version__
from mtp_serve import schema
from mtp_serve.bodies import parse_body
from mtp_serve.errors import ApiError, ErrorBody, internal_error, invalid_body
from mtp_serve.jobs import Job, RequestReader
from mtp_serve.lanes import READERS
from mtp_serve.limits import BODY_BYTES_PER_ENTRY
from mtp_serve.metrics import Metrics
from mtp_serve.middleware import KEY_NUMBER, AuthAndSizeLimit
from mtp_serve.routes.answers import Answer, Json
from mtp_serve.routes.chat import ChatAnswer
from mtp_serve.routes.completions import TextAnswer
from mtp_serve.routes.control import add_control_routes
from mtp_serve.routes.messages import Messages, MessagesAnswer
from mtp_serve.routes.responses import Responses, ResponsesAnswer
from mtp_serve.sending import GenerationResponse, JsonResponse, error_response
from mtp_serve.worker import PendingRequest, Worker


class _Route(APIRoute):
    """Parses a body and runs its endpoint in a thread. FastAPI would parse it on the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        model = get_type_hints(self.endpoint).get("body")
        if model is None:
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            raw = b"".join([chunk async for chunk in request.stream()])
            arrived = time.monotonic()
            content_type = request.headers.get("content-type", "")

            def respond() -> Any:
                body = parse_body(model, raw, content_type)
                if isinstance(body, schema.Generation | schema.Translated):
                    # Cache hits would show the holder of one key what another has sent.
                    body.cache_salt = f"{request.scope[KEY_NUMBER]}/{body.cache_salt or ''}"
                return self.endpoint(body)

            response = await READERS.run(len(raw), respond)
            if isinstance(response, GenerationResponse):
                response.request.arrived = arrived
                response.request.weight += len(raw) // BODY_BYTES_PER_ENTRY
            return response

        return handle


def build_app(
    reader: RequestReader,
    worker: Worker,
    metrics: Metrics,
    keys: Sequence[str],
    origins: Sequence[str],
    weights_folder: Path | None = None,
) -> FastAPI:
    app = FastAPI(
        title="mtp-jax",
        version=__version__,
        docs_url=None,  # Its page would load scripts from another site.
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}, 503: {"model": ErrorBody}},
        exception_handlers=dict.fromkeys(
            [ApiError, HTTPException, ClientDisconnect, RequestValidationError], _handle_error
        ),
    )
    app.router.route_class = _Route
    app.add_exception_handler(Exception, _handle_bug)
    app.add_middleware(AuthAndSizeLimit, keys=keys)
    if origins:  # It goes first, since a browser asks leave without the key.
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    llm = reader.llm
    name = reader.names[0]
    about: Json = {"object": "model", "created": int(time.time()), "owned_by": "mtp-jax"}
    about["max_model_len"] = llm.max_model_len

    def read(method: Callable[[Any], Any], body: schema.Body, samples: int = 0) -> Any:
        """Run one of the reader's methods, if the engine can take `samples` more samples."""
        reader.check_model(body.model)
        worker.check(samples)
        return method(body)

    def generate(method: Callable[[Any], Job], body: schema.Generation, answer: Answer) -> Response:
        request = PendingRequest(llm, answer.id, read(method, body, body.n), body.stream)
        return GenerationResponse(worker, request, answer)

    @app.post("/v1/completions")
    def completions(body: schema.Completion) -> Response:
        return generate(reader.completion, body, TextAnswer(body, name, llm))

    @app.post("/v1/chat/completions")
    def chat_completions(body: schema.Chat) -> Response:
        return generate(reader.chat, body, ChatAnswer(body, name, llm))

    @app.post("/v1/responses")
    def responses(body: Responses) -> Response:
        chat = body.as_chat()
        return generate(reader.chat, chat, ResponsesAnswer(body, chat, name, llm))

    @app.post("/v1/messages")
    def messages(body: Messages) -> Response:
        chat = body.as_chat()
        return generate(reader.chat, chat, MessagesAnswer(chat, name, llm))

    @app.post("/v1/messages/count_tokens")
    def count_tokens(body: Messages) -> Response:
        return JsonResponse({"input_tokens": read(reader.count_tokens, body.as_chat())})

    @app.post("/tokenize")
    def tokenize(body: schema.Tokenize) -> Response:
        return JsonResponse(read(reader.tokenize, body))

    @app.post("/detokenize")
    def detokenize(body: schema.Detokenize) -> Response:
        return JsonResponse(read(reader.detokenize, body))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return await READERS.run(0, lambda: JsonResponse(reader.tokenizer_info()))

    @app.get("/v1/models")
    async def models() -> Response:
        worker.check()
        listed = [{"id": alias, **about} for alias in reader.names]
        return JsonResponse({"object": "list", "data": listed})

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        worker.check()
        reader.check_model(model)
        return JsonResponse({"id": model, **about}) if model else await models()

    @app.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": __version__})

    @app.get("/health")
    async def health() -> Response:
        worker.check()
        return JsonResponse({"status": "ready"})

    @app.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    if weights_folder:
        add_control_routes(app, llm, worker, weights_folder)
    return app


async def _handle_bug(request: Request, error: Exception) -> Response:
    """Starlette raises the error again afterwards, and Uvicorn then logs its traceback."""
    return error_response(internal_error(error), request.scope)


async def _handle_error(request: Request, error: Any) -> Response:
    if isinstance(error, ClientDisconnect):
        error = ApiError(400, "the body was cut short")
    if isinstance(error, RequestValidationError):  # Of a query.
        error = invalid_body([{**one, "loc": one["loc"][1:]} for one in error.errors()])
    if isinstance(error, ApiError):
        return error_response(error, request.scope)
    response = error_response(ApiError(error.status_code, error.detail), request.scope)
    response.headers.update(error.headers or {})
    return response
