"""Sending an answer, whole or as server-sent events, until it ends or its client disconnects."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from mtp_serve.answers import Answer
from mtp_serve.errors import ApiError, internal_error, log
from mtp_serve.worker import PendingRequest, Worker

# The output is ASCII, so no text can fail to encode or be taken for a line break in a stream.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(body: Any, status: int = 200) -> Response:
    return Response(_encode(body), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    response = json_response(error.body, error.status)
    if error.status in (429, 503):
        response.headers["retry-after"] = "1"
    return response


class GenerationResponse(Response):
    """Submits a request and sends its answer. However it ends, the request leaves the engine."""

    def __init__(self, worker: Worker, request: PendingRequest, answer: Answer) -> None:
        super().__init__()
        self._worker = worker
        self._request = request
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._respond(scope, receive, send))
        leaving = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            self._worker.close(self._request)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self._request
        try:
            self._worker.submit(request)
            done = await request.wait()
            if request.streamed:
                request.changed.set()  # There may be output already.
                await self._stream(send)
                return
            while not done:
                done = await request.wait()
            whole = await asyncio.to_thread(lambda: self._answer.whole(request.take()))
            response = json_response(whole)
        except ApiError as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                done = await self._request.wait()
                results = self._request.take()
                if events := _events(self._answer.chunks(results)):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                if done:
                    break
            events = _events(self._answer.last_chunks(results))
        except ApiError as error:
            events = _events([error.body])
        except Exception as error:  # The status has been sent, so an event must report it.
            log.exception("A stream has failed")
            events = _events([internal_error(error).body])
        await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})


def _events(chunks: Iterable[Any]) -> bytes:
    return "".join(f"data: {_encode(chunk)}\n\n" for chunk in chunks).encode()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
