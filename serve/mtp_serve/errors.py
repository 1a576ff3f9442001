"""Errors in the shape that OpenAI's clients read."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorBody(BaseModel):
    error: Error


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "BadRequestError")
        about = {"message": self.message, "type": kind, "param": self.param, "code": self.status}
        return {"error": about}


def invalid_body(faults: Sequence[Mapping[str, Any]]) -> ApiError:
    """Pydantic reports on each member of a union; the one that got furthest says most."""
    fault = max((x for x in faults if x["loc"][:2] == faults[0]["loc"][:2]), key=_depth)
    _, *path = fault["loc"]
    if fault["type"] == "json_invalid":
        return ApiError(400, f"the body is not JSON: {fault['ctx']['error']}, at {path[0]}")
    if not path:
        return ApiError(400, "the body must be a JSON object, sent as application/json")
    name = f"{path[0]:.60}"
    if fault["type"] == "extra_forbidden" and len(path) == 1:
        return ApiError(400, f"{name} is not a supported parameter", name)
    place = "".join(f"[{x}]" if isinstance(x, int) else f".{x:.60}" for x in path[1:] if _is_key(x))
    return ApiError(400, f"{name}{place}: {fault['msg']}", name)


def _depth(fault: Mapping[str, Any]) -> tuple[int, bool]:
    return len(fault["loc"]), not fault["type"].endswith("_type")


def _is_key(step: str | int) -> bool:
    """Rather than the name of a union's member."""
    return isinstance(step, int) or (step.isidentifier() and step not in ("str", "int"))
