"""Errors in the shape that OpenAI's and Anthropic's clients read."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

log = logging.getLogger("mtp_serve")

_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    408: "RequestTimeoutError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
CONTEXT_IS_FULL = "This model's maximum context length is"
"""Agents look for these words, and then shorten the conversation."""


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorBody(BaseModel):
    error: Error


class ApiError(Exception):
    """An error response. `param` names the field of the request that is at fault, if one is."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "BadRequestError")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.status}
        return {"error": error}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        """Anthropic's clients know a full context by other words."""
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        prefix = "prompt is too long. " if self.message.startswith(CONTEXT_IS_FULL) else ""
        return {"type": "error", "error": {"type": kind, "message": prefix + self.message}}


def internal_error(error: Exception) -> ApiError:
    """The 500 that a client gets for a bug of ours. The details belong in the log."""
    return ApiError(500, f"the server failed: {type(error).__name__}")


def invalid_body(faults: Sequence[Mapping[str, Any]]) -> ApiError:
    """Turn pydantic's list of faults in a body into a 400 about the first bad field."""
    # Pydantic reports on each member of a union. The one that got furthest says the most.
    first_field = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(first_field, key=_depth)
    path = fault["loc"]
    name = f"{path[0]!s:.60}"
    place = ""
    for step in path[1:]:
        if isinstance(step, int):
            place += f"[{step}]"
        elif step.isidentifier() and step not in ("str", "int"):  # Not a union member's name.
            place += f".{step:.60}"
    cause = fault["msg"]
    if fault["type"] == "union_tag_invalid":
        cause = f"the type {fault['ctx']['tag']:.60} is not supported"
    return ApiError(400, f"{name}{place}: {cause:.300}", name)


def _depth(fault: Mapping[str, Any]) -> tuple[int, bool]:
    return len(fault["loc"]), not fault["type"].endswith("_type")
