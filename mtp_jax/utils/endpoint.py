"""The address of an OpenAI-compatible server, and the model that it serves.

This module imports httpx, so commands import it only when they are about to contact a server.
"""

from dataclasses import dataclass, replace
from typing import Any

import httpx

from mtp_jax.errors import InputError, first_line, located, require_int
from mtp_jax.utils.credentials import without_credentials
from mtp_jax.utils.json_fields import (
    JsonObject,
    optional_object,
    parse_json,
    require_object,
    require_objects,
)

QUERY_TIMEOUT = 30
"""The most seconds to wait for a request that generates nothing, such as the list of models."""

_LOOPBACK = "localhost", "127.0.0.1", "::1"
# SGLang refuses a request that does not leave room for its drafts, whose number it does not
# publish, and a prompt within six more tokens of the context's end.
_SGLANG_MARGIN = 6 + 64
_MIN_CONTEXT = 64


@dataclass(frozen=True)
class Endpoint:
    """A server that has answered, with the model to ask it for. `connect` makes one."""

    url: str  # Without the final /v1.
    api_key: str | None
    timeout: float  # Seconds for each completion.
    model: str = ""
    max_model_len: int | None = None  # None if the server does not report it.
    owner: str = ""  # Engines give their own name as the owner of a model.

    @property
    def is_llama_cpp(self) -> bool:
        return self.owner == "llamacpp"

    @property
    def shown_url(self) -> str:
        return without_credentials(self.url)

    def client_settings(self) -> dict[str, Any]:
        """Return the arguments of an `httpx.Client` or `httpx.AsyncClient` for this server."""
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        is_local = httpx.URL(self.url).host in _LOOPBACK  # No proxy could reach such a server.
        return {"base_url": self.url, "headers": headers, "trust_env": not is_local}


def connect(
    url: str, api_key: str | None = None, model: str | None = None, timeout: float = 600
) -> Endpoint:
    """Ask a server which models it has, and choose `model`, or by default the first.

    Raises:
        InputError: The server cannot be reached, or does not list that model.
    """
    endpoint = Endpoint(url.rstrip("/").removesuffix("/v1"), api_key, timeout)
    with located(f"{endpoint.shown_url} cannot be used"):
        response = check_status(_request_models(endpoint))
        with located("its list of models"):
            return _with_model(endpoint, json_body(response), model)


def check_status(response: httpx.Response) -> httpx.Response:
    """Return `response` if its status is 200, and otherwise raise an InputError that quotes it."""
    if response.status_code != 200:
        raise InputError(f"HTTP {response.status_code}: {text_body(response):.200}")
    return response


def text_body(response: httpx.Response) -> str:
    """Return the body as UTF-8 text, whichever character set the headers claim."""
    return response.content.decode(errors="replace")


def json_body(response: httpx.Response) -> JsonObject:
    """Return the body if it is a JSON object, and otherwise raise an InputError."""
    return require_object("it", parse_json(response.content))


def cause_of(error: Exception) -> str:
    """Describe an error in one line. Some of httpx's errors have only a type and no message."""
    return first_line(error) or type(error).__name__


def _request_models(endpoint: Endpoint) -> httpx.Response:
    timeout = min(endpoint.timeout, QUERY_TIMEOUT)
    try:
        with httpx.Client(**endpoint.client_settings(), timeout=timeout) as client:
            return client.get("/v1/models")
    # httpx raises ValueError for a host name, an API key or a proxy setting that it cannot use.
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise InputError(cause_of(error)) from None


def _with_model(endpoint: Endpoint, listing: JsonObject, name: str | None) -> Endpoint:
    models = require_objects("data", listing.get("data"))
    model = next((model for model in models if name in (None, model.get("id"))), None)
    if model is None:
        raise InputError(f"it has no {name or 'model'}")
    if not isinstance(model.get("id"), str):
        raise InputError(f"a model's id must be text, not {model.get('id')!r:.60}")
    endpoint = replace(endpoint, model=model["id"], owner=str(model.get("owned_by") or ""))
    limit = None
    if context := model.get("max_model_len") or optional_object(model, "meta").get("n_ctx"):
        limit = require_int("its context length", context, _MIN_CONTEXT)
        if endpoint.is_llama_cpp:
            limit -= 1  # It stops one token before its context is full.
        elif endpoint.owner == "sglang":
            limit = max(limit - _SGLANG_MARGIN, limit // 2)
    return replace(endpoint, max_model_len=limit)
