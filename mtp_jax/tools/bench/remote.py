"""Timing any OpenAI-compatible server, by whole replies and its own counts of tokens."""

import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from mtp_jax.errors import InputError, located, require_int
from mtp_jax.oracle.sweep.client import Server, cause_of, checked
from mtp_jax.tools.bench.contenders import Timing

_WORDS = ("the", "of", "and", "to", "in", "is", "for", "that", "with", "as", "on", "be", "it", "or")


class Remote:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._extras = {"ignore_eos": True}

    def prefill(self, tokens: int) -> Timing:
        """Common words, a token each in most tokenizers, in an order that no cache has seen."""
        (usage,), seconds = self._ask([" ".join(random.choices(_WORDS, k=tokens))], 1)
        return Timing(usage["prompt_tokens"], seconds)

    def decode(self, prompts: Sequence[str], tokens: int) -> Timing:
        usages, seconds = self._ask(prompts, tokens)
        return Timing(sum(usage["completion_tokens"] for usage in usages), seconds)

    def _ask(self, prompts: Sequence[str], tokens: int) -> tuple[list[dict[str, int]], float]:
        server = self._server
        limits = httpx.Limits(max_connections=None)

        def one(prompt: str) -> dict[str, int]:
            body: dict[str, Any] = {"model": server.name, "prompt": prompt, "max_tokens": tokens}
            body["temperature"] = 0
            response = client.post("/v1/completions", json=body | self._extras)
            if response.status_code in (400, 422) and "ignore_eos" in response.text:
                self._extras = {}
                response = client.post("/v1/completions", json=body)
            checked(response)
            with located("its reply"):
                usage = response.json()["usage"]
                names = ("prompt_tokens", "completion_tokens")
                return {name: require_int(name, usage[name], 0) for name in names}

        try:
            with (
                httpx.Client(**server.settings(), timeout=server.timeout, limits=limits) as client,
                ThreadPoolExecutor(len(prompts)) as pool,
            ):
                start = time.perf_counter()
                return list(pool.map(one, prompts)), time.perf_counter() - start
        except (httpx.HTTPError, ValueError) as error:
            raise InputError(f"{server.shown_url} cannot be timed: {cause_of(error)}") from None
