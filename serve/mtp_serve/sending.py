"""Sending an answer, whole or as server-sent events, until it ends or its client disconnects.

The JSON is ASCII, so no text can fail to encode or break a stream's lines.
"""

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from mtp_serve.errors import ApiError, internal_error, log
from mtp_serve.lanes import WRITERS
from mtp_serve.routes.answers import Answer, Json, Results
from mtp_serve.worker import PendingRequest, Worker

encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_ITEMS_AT_ONCE = 1024
_CHUNK_CHARACTERS = 1 << 20

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_LIGHT = 256  # An answer's size up to which writing it takes less time than a change of thread.


def in_pieces(value: Any) -> Iterator[str]:
    """The same as `encode`, which holds the GIL for seconds on a large answer."""
    if isinstance(value, dict) and any(isinstance(item, dict | list) for item in value.values()):
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{encode(str(key))}:"
            yield from in_pieces(item)
        yield "}"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            yield ("," if start else "[") + encode(value[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield "]"
    elif isinstance(value, list) and value and _is_choice(value[0]):
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from in_pieces(item)
        yield "]"
    else:
        yield encode(value)


def in_chunks(pieces: Iterable[str]) -> list[bytes]:
    """Join the pieces into chunks that the event loop can each send in a moment."""
    chunks = [bytearray()]
    for piece in pieces:
        if len(chunks[-1]) > _CHUNK_CHARACTERS:
            chunks.append(bytearray())
        chunks[-1] += piece.encode()
    return [bytes(chunks.pop(0)) for _ in range(len(chunks))]


def _is_choice(value: Any) -> bool:
    return isinstance(value, dict) and "finish_reason" in value


class JsonResponse(Response):
    """It is encoded when it is made, which any thread may do."""

    media_type = "application/json"

    def __init__(self, body: Any, status: int = 200) -> None:
        super().__init__(status_code=status)
        self._chunks = in_chunks(in_pieces(body))
        self.headers["content-length"] = str(sum(map(len, self._chunks)))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        await _send_chunks(send, self._chunks, last=True)


def error_response(error: ApiError, scope: Scope) -> Response:
    is_anthropic = scope["path"].startswith("/v1/messages")
    response = JsonResponse(error.anthropic_body if is_anthropic else error.body, error.status)
    if error.status in (429, 503):
        response.headers["retry-after"] = "1"
    return response


class GenerationResponse(Response):
    """Submits a request and sends its answer. However it ends, the request leaves the engine."""

    def __init__(self, worker: Worker, request: PendingRequest, answer: Answer) -> None:
        super().__init__()
        self._worker = worker
        self.request = request
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def close_and_send(message: Message) -> None:
            # Once the client has the last byte, its next request must not find this one counted.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                self._worker.close(self.request)
            await send(message)

        answering = asyncio.create_task(self._respond(scope, receive, close_and_send))
        leaving = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            self._worker.close(self.request)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self.request
        try:
            self._worker.submit(request)
            done = await request.wait()
            if request.streamed:
                request.changed.set()  # There may be output already.
                await self._stream(send)
                return
            while not done:
                done = await request.wait()
            results = request.take()
            response: Response = await WRITERS.run(
                self._answer.size(results), lambda: JsonResponse(self._answer.whole(results))
            )
        except ApiError as error:
            response = error_response(error, scope)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        answer = self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            done = False
            while not done:
                done = await self.request.wait()
                results = self.request.take()
                await _send_chunks(send, await self._events(results))
            last = list(answer.last_chunks(results))
        except ApiError as error:
            last = [answer.error_chunk(error)]
        except Exception as error:  # The status has been sent, so an event must report it.
            log.exception("A stream has failed")
            last = [answer.error_chunk(internal_error(error))]
        pieces = [*_event_pieces(last, _in_one_piece), answer.end_of_stream]
        await _send_chunks(send, in_chunks(pieces), last=True)

    async def _events(self, results: Results) -> list[bytes]:
        size = self._answer.size(results)
        chunks = self._answer.chunks(results)
        if size <= _LIGHT:
            return in_chunks(_event_pieces(chunks, _in_one_piece))
        return await WRITERS.run(size, lambda: in_chunks(_event_pieces(chunks, in_pieces)))


def _in_one_piece(value: Any) -> Iterable[str]:
    return [encode(value)]


def _event_pieces(chunks: Iterable[Json], write: Callable[[Any], Iterable[str]]) -> Iterator[str]:
    """A chunk that has a type is an event of that name."""
    for chunk in chunks:
        yield f"event: {chunk['type']}\ndata: " if "type" in chunk else "data: "
        yield from write(chunk)
        yield "\n\n"


async def _send_chunks(send: Send, chunks: list[bytes], *, last: bool = False) -> None:
    for index, chunk in enumerate(chunks, 1):
        more = index < len(chunks)
        if chunk or (last and not more):
            await send({"type": "http.response.body", "body": chunk, "more_body": more or not last})
        if more:
            await asyncio.sleep(0)  # `send` returns at once if the client keeps up.


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
