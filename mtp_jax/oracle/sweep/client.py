"""Sends a condition's requests to an OpenAI-compatible server. What goes wrong is recorded."""

import asyncio
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

from mtp_jax.errors import InputError, first_line, located, require_int
from mtp_jax.oracle.records import without_nulls
from mtp_jax.oracle.replies import Row, events, joined, rows_of
from mtp_jax.oracle.sweep.acceptance import acceptance_between
from mtp_jax.oracle.sweep.conditions import Condition, Probe
from mtp_jax.oracle.sweep.files import Trial

# Every rule is spelled out, or the server would fill in those of its generation config.
NEUTRAL = {"temperature": 0, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
NEUTRAL |= {"presence_penalty": 0, "frequency_penalty": 0}
_LOOPBACK = "localhost", "127.0.0.1", "::1"


@dataclass
class Server:
    url: str
    api_key: str | None = None
    timeout: float = 600
    logprobs: bool = True
    name: str | None = None
    limit: int | None = field(default=None, init=False)
    _llama: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        """Asks what it serves. Not reaching it at all is the user's mistake."""
        self.url = self.url.rstrip("/").removesuffix("/v1")
        try:
            with httpx.Client(**self.settings(), timeout=min(self.timeout, 30)) as client:
                models = checked(client.get("/v1/models")).json()
                with located("its list of models"):
                    model = next((x for x in models["data"] if self.name in (None, x["id"])), None)
                    if model is None:
                        raise InputError(f"it has no {self.name or 'model'}")
                    self.name = model["id"]
                    self._llama = model.get("owned_by") == "llamacpp"
                    limit = model.get("max_model_len") or model.get("meta", {}).get("n_ctx")
                    self.limit = limit and require_int("its context", limit, 64) - self._llama
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise InputError(f"{self.shown_url} cannot be used: {cause_of(error)}") from None

    @property
    def shown_url(self) -> str:
        """Without a password, since reports are passed around."""
        scheme, _, rest = self.url.partition("://")
        return f"{scheme}://{rest.rpartition('@')[2]}"

    def run(self, condition: Condition, sampling: Mapping[str, Any]) -> Trial:
        async def trial() -> Trial:
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
            async with httpx.AsyncClient(**self.settings(), timeout=None, limits=limits) as client:
                before = await self._metrics(client)
                rows = await self._rows(client, condition, sampling)
                acceptance = acceptance_between(before, await self._metrics(client))
                (recheck,) = await self._rows(client, condition.recheck, sampling)
            return Trial(condition, dict(sampling), rows, recheck, acceptance)

        return asyncio.run(trial())

    async def _rows(
        self, client: httpx.AsyncClient, condition: Condition, sampling: Mapping[str, Any]
    ) -> list[Row]:
        rows: dict[tuple[int, int], Row] = {}
        shared_salt = secrets.token_hex(16)

        async def one_client(probes: Iterator[tuple[int, Probe]]) -> None:
            for index, probe in probes:
                prompt = condition.prompt(probe)
                for turn in range(condition.turns):
                    asked = {**sampling, "max_tokens": probe.max_tokens}
                    asked["ignore_eos"] = probe.ignore_eos
                    body = asked | {"prompt": prompt, "stream": condition.stream}
                    body["cache_salt"] = shared_salt if condition.warm else secrets.token_hex(16)
                    body |= {"cache_prompt": condition.warm} if self._llama else {}
                    name = f"{condition.name} #{index}" + f".{turn}" * (condition.turns > 1)
                    row = await self._ask(client, body)
                    rows[index, turn] = asked | row | {"id": name, "prompt_token_ids": prompt}
                    if row.get("unanswered"):
                        return  # Or a server that hangs would cost a time-out for every probe.
                    prompt = [*prompt, *row.get("token_ids", ()), *probe.prompt]

        probes = iter(enumerate(condition.probes))
        await asyncio.gather(*(one_client(probes) for _ in range(condition.concurrency)))
        return [rows[key] for key in sorted(rows)]

    async def _ask(self, client: httpx.AsyncClient, body: Row) -> Row:
        body |= {"model": self.name, "return_token_ids": True}
        if self.logprobs or self._llama:  # llama.cpp gives ids only with log-probabilities.
            body["logprobs"] = 1
        try:
            async with asyncio.timeout(self.timeout):
                response = checked(await client.post("/v1/completions", json=body))
            with located("the reply"):
                streamed = body["stream"] and joined(events(response.text.split("\n")))
                (reply,) = streamed or [response.json()]
                (row,) = rows_of(reply)
                if row["finish_reason"] not in ("stop", "length"):
                    raise InputError(f"its finish_reason is {row['finish_reason']!r:.60}")
                details = (reply.get("usage") or {}).get("prompt_tokens_details") or {}
                row["cached_tokens"] = details.get("cached_tokens")
                row["logprobs"] = row["logprobs"] if self.logprobs else None
                return without_nulls(row)
        except TimeoutError:
            return {"error": f"no answer in {self.timeout:g} s", "unanswered": True}
        except httpx.HTTPError as error:
            return {"error": f"the connection failed: {cause_of(error)}", "unanswered": True}
        except ValueError as error:
            return {"error": str(error)}

    async def _metrics(self, client: httpx.AsyncClient) -> str:
        with suppress(httpx.HTTPError, ValueError, TimeoutError):
            async with asyncio.timeout(min(self.timeout, 30)):
                return checked(await client.get("/metrics")).text
        return ""

    def settings(self) -> dict[str, Any]:
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        local = httpx.URL(self.url).host in _LOOPBACK  # No proxy could reach it.
        return {"base_url": self.url, "headers": headers, "trust_env": not local}


def checked(response: httpx.Response) -> httpx.Response:
    if response.status_code != 200:
        raise InputError(f"HTTP {response.status_code}: {response.text:.200}")
    return response


def cause_of(error: Exception) -> str:
    return first_line(error) or type(error).__name__
