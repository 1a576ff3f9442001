"""Times an OpenAI-compatible server, by whole replies and the server's own token counts."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import httpx

from mtp_jax.errors import InputError, located, require_int
from mtp_jax.tools.bench.timing import Timing
from mtp_jax.utils.endpoint import Endpoint, cause_of, check_status, json_body, text_body
from mtp_jax.utils.json_fields import require_object

# Each of these is one token in most tokenizers.
_WORDS = ("the", "of", "and", "to", "in", "is", "for", "that", "with", "as", "on", "be", "it", "or")


class _Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int


class ServerTimer:
    """Each method raises InputError if the server fails or sends a malformed reply."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._extensions = {"ignore_eos": True}  # Dropped if the server refuses it.

    def prefill(self, tokens: int) -> Timing:
        """Time a prompt of about `tokens` tokens, in a random order that no cache has seen."""
        prompt = " ".join(random.choices(_WORDS, k=tokens))
        (usage,), seconds = self._complete_all([prompt], max_tokens=1)
        return Timing(usage.prompt_tokens, seconds)

    def decode(self, prompts: Sequence[str], max_tokens: int) -> Timing:
        """Time concurrent requests from start to end, which includes their prefill."""
        usages, seconds = self._complete_all(prompts, max_tokens)
        return Timing(sum(usage.completion_tokens for usage in usages), seconds)

    def _complete_all(self, prompts: Sequence[str], max_tokens: int) -> tuple[list[_Usage], float]:
        endpoint = self._endpoint
        settings = endpoint.client_settings()
        limits = httpx.Limits(max_connections=None)
        with (
            located(f"{endpoint.shown_url} cannot be timed"),
            httpx.Client(**settings, timeout=endpoint.timeout, limits=limits) as client,
            ThreadPoolExecutor(len(prompts)) as pool,
        ):
            start = time.perf_counter()
            usages = list(pool.map(partial(self._complete, client, max_tokens), prompts))
            return usages, time.perf_counter() - start

    def _complete(self, client: httpx.Client, max_tokens: int, prompt: str) -> _Usage:
        body = {
            "model": self._endpoint.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
        }
        try:
            response = client.post("/v1/completions", json=body | self._extensions)
            if response.status_code in (400, 422) and "ignore_eos" in text_body(response):
                self._extensions = {}
                response = client.post("/v1/completions", json=body)
        except httpx.HTTPError as error:
            raise InputError(cause_of(error)) from None
        check_status(response)
        with located("its reply"):
            usage = require_object("usage", json_body(response).get("usage"))
            return _Usage(*(require_int(name, usage.get(name), 0) for name in _Usage._fields))
