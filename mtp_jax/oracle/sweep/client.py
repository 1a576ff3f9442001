"""Sends a condition's requests to the server under test, and records the replies as rows.

A time-out, a lost connection or a malformed reply is the server's fault, and becomes a row with an
`error`. Any other exception is a bug of ours, and ends the sweep.
"""

import asyncio
import json
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from mtp_jax.errors import InputError, located, require_int
from mtp_jax.oracle.inputs.replies import OutputFields, replies_in_stream, rows_of
from mtp_jax.oracle.sweep.conditions import Condition, Probe
from mtp_jax.oracle.sweep.files import Trial
from mtp_jax.oracle.sweep.metrics import Drafted, acceptance_between, acceptance_in
from mtp_jax.utils.endpoint import (
    QUERY_TIMEOUT,
    Endpoint,
    cause_of,
    check_status,
    json_body,
    text_body,
)
from mtp_jax.utils.json_fields import (
    optional_object,
    parse_json,
    require_list,
    require_object,
    without_nulls,
)

# The route and the key under which a server states its version, if they are not vLLM's.
_VERSIONS = {"llamacpp": ("/props", "build_info"), "sglang": ("/server_info", "version")}


def run_trial(
    endpoint: Endpoint, condition: Condition, sampling: Mapping[str, Any], *, logprobs: bool
) -> Trial:
    """Send a condition's traffic, and then one request alone to see whether any damage lasts."""

    async def run() -> Trial:
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        settings = endpoint.client_settings()
        async with httpx.AsyncClient(**settings, timeout=None, limits=limits) as http:
            sender = _Sender(endpoint, http, sampling, logprobs)
            version = await sender.server_version()
            before = await sender.query("/metrics")
            rows = await sender.send(condition)
            after = await sender.query("/metrics")
            (recheck,) = await sender.send(condition.recheck)
        drafted = [row.pop("drafted") for row in rows if "drafted" in row]
        recheck.pop("drafted", None)
        rows = [without_nulls({"engine_version": version}) | row for row in rows]
        acceptance = acceptance_between(before, after) or acceptance_in(drafted)
        return Trial(condition, dict(sampling), rows, recheck, acceptance)

    return asyncio.run(run())


def read_completion(response: httpx.Response, *, streamed: bool) -> OutputFields:
    """Convert the response to a request for one completion, or raise an InputError."""
    check_status(response)
    with located("the reply"):
        replies = replies_in_stream(text_body(response)) if streamed else []
        replies = replies or [json_body(response)]  # A server may ignore `stream`.
        rows = [row for reply in replies for row in rows_of(reply)]
        if len(rows) != 1:
            raise InputError(f"it must hold one completion, not {len(rows)}")
        row = rows[0]
        if row["finish_reason"] not in ("stop", "length"):
            raise InputError(f"its finish_reason is {row['finish_reason']!r:.60}")
        if row["token_ids"] is not None:  # They may be sent back, in the next turn's prompt.
            for token in require_list("its token ids", row["token_ids"]):
                require_int("a token id", token, 0)
        details = optional_object(optional_object(replies[0], "usage"), "prompt_tokens_details")
        row["cached_tokens"] = details.get("cached_tokens")
        row["drafted"] = Drafted.of(replies[0])
        return without_nulls(row)


@dataclass(frozen=True)
class _Sender:
    endpoint: Endpoint
    http: httpx.AsyncClient
    sampling: Mapping[str, Any]
    logprobs: bool

    async def send(self, condition: Condition) -> list[OutputFields]:
        """Return a row for each request that was sent, in the order of the probes."""
        rows: dict[int, list[OutputFields]] = {}
        shared_salt = secrets.token_hex(16) if condition.warm else None

        async def one_client(queue: Iterator[tuple[int, Probe]]) -> None:
            for index, probe in queue:
                rows[index] = await self._send_turns(condition, index, probe, shared_salt)
                if rows[index][-1].get("unanswered"):
                    return  # Otherwise a server that hangs would cost a time-out for every probe.

        queue = enumerate(condition.probes)
        await asyncio.gather(*(one_client(queue) for _ in range(condition.concurrency)))
        return [row for index in sorted(rows) for row in rows[index]]

    async def server_version(self) -> str | None:
        route, key = _VERSIONS.get(self.endpoint.owner, ("/version", "version"))
        with suppress(InputError):
            version = require_object("it", parse_json(await self.query(route))).get(key)
            return f"{self.endpoint.owner} {version}".strip() if isinstance(version, str) else None
        return None

    async def query(self, route: str) -> str:
        """Return the route's text, or an empty text if the server does not give it."""
        try:
            async with asyncio.timeout(min(self.endpoint.timeout, QUERY_TIMEOUT)):
                response = await self.http.get(route)
        except (httpx.HTTPError, TimeoutError):
            return ""
        return text_body(response) if response.status_code == 200 else ""

    async def _send_turns(
        self, condition: Condition, index: int, probe: Probe, shared_salt: str | None
    ) -> list[OutputFields]:
        params = {**self.sampling, "max_tokens": probe.max_tokens, "ignore_eos": probe.ignore_eos}
        prompt = condition.prompt(probe)
        rows = []
        for turn in range(condition.turns):
            name = f"{condition.name} #{index}"
            if condition.turns > 1:
                name += f".{turn}"
            if params.get("temperature"):  # A replay of the condition then has the same seeds.
                params["seed"] = zlib.crc32(ascii(name).encode()) >> 1
            body = params | {
                "model": self.endpoint.model,
                "prompt": prompt,
                "stream": condition.stream,
                "return_token_ids": True,
                "cache_salt": shared_salt or secrets.token_hex(16),
            }
            if self.endpoint.is_llama_cpp:
                body["cache_prompt"] = condition.warm
                body["repeat_penalty"] = params.get("repetition_penalty", 1)
            if self.logprobs or self.endpoint.is_llama_cpp:
                body["logprobs"] = 1  # llama.cpp gives token ids only with log-probabilities.
            row = await self._post(body)
            if not self.logprobs:
                row.pop("logprobs", None)

            rows.append(params | row | {"id": name, "prompt_token_ids": prompt})
            if row.get("unanswered"):
                break
            prompt = [*prompt, *row.get("token_ids", ()), *probe.prompt]
        return rows

    async def _post(self, body: Mapping[str, Any]) -> OutputFields:
        # httpx's own encoder refuses a logit_bias of minus infinity, which servers accept.
        content = json.dumps(body, separators=(",", ":"))
        headers = {"Content-Type": "application/json"}
        timeout = self.endpoint.timeout
        try:
            async with asyncio.timeout(timeout):
                response = await self.http.post("/v1/completions", content=content, headers=headers)
        except TimeoutError:
            return {"error": f"no answer in {timeout:g} s", "unanswered": True}
        except httpx.HTTPError as error:
            return {"error": f"the connection failed: {cause_of(error)}", "unanswered": True}
        try:
            return read_completion(response, streamed=body["stream"])
        except InputError as error:
            return {"error": str(error)}
