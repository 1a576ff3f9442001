"""The three ways to ask the engine, for features.py. Each takes the same request bodies."""

import asyncio
import json
import re
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import httpx

from mtp_jax import LLM, SamplingParams, StructuredOutputsParams
from mtp_jax.batch.job import Job
from mtp_jax.batch.run import run_batch
from mtp_jax.cli.data_flags import data_file

Body = dict[str, Any]
"""A `prompt` of token ids, and sampling parameters under the server's names."""
COMMAND = sys.executable, "-m", "mtp_jax"


def flags(options: dict[str, Any]) -> list[str]:
    spelled = {name: x if isinstance(x, str) else json.dumps(x) for name, x in options.items()}
    return [f"--{name.replace('_', '-')}={value}" for name, value in spelled.items()]


def in_library(llm: LLM, bodies: list[Body]) -> list[int]:
    """Returns the length of each first sample."""
    llm.reset_prefix_cache()
    prompts = [{"prompt_token_ids": body["prompt"]} for body in bodies]
    params = []
    for body in bodies:
        given = {name: value for name, value in body.items() if name != "prompt"}
        given["structured_outputs"] = StructuredOutputsParams.from_request(body)
        params.append(SamplingParams(**given))
    results = llm.generate(prompts, params, use_tqdm=False)
    return [len(result.outputs[0].token_ids) for result in results]


def in_batch(llm: LLM, bodies: list[Body]) -> None:
    """`mtp-jax batch` on an engine that is loaded. It reads, hashes and saves as usual."""
    llm.reset_prefix_cache()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "in.jsonl")
        rows = [dict(body) for body in bodies]
        for row in rows:
            row["prompt_token_ids"] = row.pop("prompt")
        file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        loaded = mock.patch("mtp_jax.batch.worker.LLM", return_value=llm)
        with loaded, data_file(file, None, None) as layout:
            run_batch(layout, Path(folder, "out.jsonl"), Job())


def on_server(url: str, bodies: list[Body], *, stream: bool) -> None:
    """The replies are not parsed, which would compete with the server for the cores."""
    more = {"stream": stream, "cache_salt": secrets.token_hex()}

    async def ask_all() -> None:
        async with httpx.AsyncClient(timeout=3600, verify=False, trust_env=False) as client:
            asked = [client.post(f"{url}/v1/completions", json=body | more) for body in bodies]
            for reply in await asyncio.gather(*asked):
                if reply.is_error or b'"error":{' in reply.content:
                    sys.exit(reply.text[-500:])

    asyncio.run(ask_all())


@contextmanager
def served(options: dict[str, Any], until: str, env: dict[str, str] | None = None) -> Iterator[str]:
    """Start a server on loopback, and yield its URL once its log has said `until`."""
    command = [*COMMAND, "serve", *flags(options), "--port=0", "--disable-uvicorn-access-log"]
    log = ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as child:
        try:
            for line in child.stderr or ():
                log += line
                if "failed to compile" in line:
                    break
                if until in line:
                    yield re.findall(r"Ready at (\S+)", log)[0]
                    return
            sys.exit(log)
        finally:
            child.kill()
