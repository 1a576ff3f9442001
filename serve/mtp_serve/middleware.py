"""The checks that come before a body is parsed: the API key, and the size of the body."""

import asyncio
import os
import secrets
from collections.abc import Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mtp_serve.errors import ApiError
from mtp_serve.limits import MAX_BODY_BYTES, MAX_UNREAD_BYTES
from mtp_serve.responses import error_response

_OPEN_PATHS = "/health", "/metrics"
_SMALL_BODY = 1 << 16  # These get in however many large ones are waiting.


class AuthAndSizeLimit:
    """ASGI middleware. FastAPI's own size limit answers in plain text, but clients expect JSON."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [os.fsencode(key) for key in keys]
        self._unread = 0  # The bytes of all the bodies that no endpoint has yet read.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        received = 0
        is_whole = False
        has_answered = False

        async def send_and_note(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        async def receive_within_limit() -> Message:
            nonlocal received, is_whole
            if is_whole:  # The body has been read, and its answer is watching for a disconnection.
                self._unread -= received
                received = 0
                return await receive()
            _check_size(int(headers.get(b"content-length", 0)))
            message = await receive()
            is_whole = not message.get("more_body")
            received += len(message.get("body", b""))
            self._unread += len(message.get("body", b""))
            _check_size(received)
            if received > _SMALL_BODY and self._unread > MAX_UNREAD_BYTES:
                raise ApiError(429, "the queue is full: too many large bodies are waiting")
            return message

        if scope["path"] not in _OPEN_PATHS and not self._is_authorised(headers):
            refusal = error_response(ApiError(401, "the API key is missing or wrong"), scope)
            await refusal(scope, receive, send)
            return
        try:
            await self._app(scope, receive_within_limit, send_and_note)
        except asyncio.CancelledError:  # Uvicorn has given up waiting, and would log a traceback.
            if not has_answered:
                refusal = error_response(ApiError(503, "the server is shutting down"), scope)
                await refusal(scope, receive, send)
        finally:
            self._unread -= received

    def _is_authorised(self, headers: dict[bytes, bytes]) -> bool:
        """Anthropic's clients send the key in a header of its own."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        known = any(secrets.compare_digest(one, key) for one in given for key in self._keys)
        return known or not self._keys


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
