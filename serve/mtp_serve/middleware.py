"""The checks that come before a body is parsed: the API key, and the size of the body."""

import os
import secrets
from collections.abc import Sequence

from fastapi import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mtp_serve.errors import ApiError
from mtp_serve.responses import error_response
from mtp_serve.schema import MAX_BODY_BYTES

_OPEN_PATHS = "/health", "/metrics"


class AuthAndSizeLimit:
    """ASGI middleware. FastAPI's own size limit answers in plain text, but clients expect JSON."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [os.fsencode(key) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            _check_size(int(headers.get(b"content-length", 0)))
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        if scope["path"] in _OPEN_PATHS or self._is_authorised(headers.get(b"authorization", b"")):
            await self._app(scope, receive_within_limit, send)
        else:
            refusal = error_response(ApiError(401, "the API key is missing or wrong"))
            await refusal(scope, receive, send)

    def _is_authorised(self, authorization: bytes) -> bool:
        scheme, _, given = authorization.partition(b" ")
        known = any(secrets.compare_digest(given, key) for key in self._keys)
        return not self._keys or (known and scheme.lower() == b"bearer")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
