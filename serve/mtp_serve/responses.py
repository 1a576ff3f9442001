"""Sending an answer, whole or as server-sent events, for as long as its client stays."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from mtp_serve.answers import Answer
from mtp_serve.errors import ApiError
from mtp_serve.worker import Ticket, Worker

# Only ASCII leaves, so no text can fail to encode, or pass for a line break in a stream.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def json_response(body: Any, status: int = 200) -> Response:
    return Response(_encode(body), status, media_type="application/json")


def error_response(error: ApiError) -> Response:
    response = json_response(error.body, error.status)
    if error.status in (429, 503):
        response.headers["retry-after"] = "1"
    return response


class Generating(Response):
    """Holds a ticket from start to end, so that no way out can leave it in the engine."""

    def __init__(self, worker: Worker, ticket: Ticket, answer: Answer) -> None:
        super().__init__()
        self._worker = worker
        self._ticket = ticket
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
            self._worker.close(self._ticket)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket = self._ticket
        try:
            self._worker.submit(ticket)
            results, done = await ticket.news()
            if ticket.streamed:
                ticket.changed.set()
                await self._stream(send)
                return
            while not done:
                results, done = await ticket.news()
            response = json_response(await asyncio.to_thread(self._answer.whole, results))
        except ApiError as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                results, done = await self._ticket.news()
                if events := _events(self._answer.chunks(results)):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                if done:
                    break
            events = _events(self._answer.last_chunks(results))
        except ApiError as error:
            events = _events([error.body])
        await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})


def _events(chunks: Iterable[Any]) -> bytes:
    return "".join(f"data: {_encode(chunk)}\n\n" for chunk in chunks).encode()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
