"""The checks that come before a body is parsed: the API key, and the body's size and pace."""

import asyncio
import os
import secrets
import time
from collections.abc import Sequence

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mtp_serve import limits
from mtp_serve.errors import ApiError
from mtp_serve.limits import MAX_BODY_BYTES, MAX_UNREAD_BYTES
from mtp_serve.sending import error_response

KEY_NUMBER = "mtp_serve.key_number"
"""Under this name, a request's scope says which of the keys it has."""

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
        deadline = time.monotonic() + limits.MAX_UPLOAD_SECONDS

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
            message = await _in_time(receive, deadline)
            is_whole = not message.get("more_body")
            received += len(message.get("body", b""))
            self._unread += len(message.get("body", b""))
            _check_size(received)
            if received > _SMALL_BODY and self._unread > MAX_UNREAD_BYTES:
                raise ApiError(429, "the queue is full: too many large bodies are waiting")
            return message

        scope[KEY_NUMBER] = self._key_number(headers)
        if scope["path"] not in _OPEN_PATHS and scope[KEY_NUMBER] is None:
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

    def _key_number(self, headers: dict[bytes, bytes]) -> int | None:
        """Anthropic's clients send the key in a header of its own."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = [headers.get(b"x-api-key", b""), token if scheme.lower() == b"bearer" else b""]
        for number, key in enumerate(self._keys):
            if any(secrets.compare_digest(one, key) for one in given):
                return number
        return None if self._keys else 0


async def _in_time(receive: Receive, deadline: float) -> Message:
    try:
        async with asyncio.timeout(min(limits.MAX_STALL_SECONDS, deadline - time.monotonic())):
            return await receive()
    except TimeoutError:
        raise ApiError(
            408,
            f"the body must arrive within {limits.MAX_UPLOAD_SECONDS} s, with no pause of "
            f"{limits.MAX_STALL_SECONDS} s",
        ) from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
