"""From a row to the requests that answer it: one, or one more for each later turn."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

from mtp_jax import LLM, ReplyParser, RequestOutput, SamplingParams
from mtp_jax.batch.job import Job, Row
from mtp_jax.batch.tasks import Asks
from mtp_jax.engine.request import sample_seed
from mtp_jax.errors import InputError
from mtp_jax.records.columns import PARAMETERS
from mtp_jax.records.prompts import read_prompt

MAX_TOKENS = 512
"""Unless a row, a flag or the generation config gives another limit."""


class Asker:
    def __init__(self, llm: LLM, job: Job) -> None:
        self._llm = llm
        self._job = job
        llm.get_default_sampling_params()  # A bad generation config is no row's fault.
        defaults = llm._engine.frontend.sampling_defaults
        self._usual = {"max_tokens": MAX_TOKENS, "temperature": 1.0, **defaults, **job.sampling}

    def parameters(self, row: Row) -> dict[str, Any]:
        """The row's own come first, then the flags, then the generation config."""
        nested = row.columns.get("sampling_params") or {}
        if not isinstance(nested, Mapping):
            raise InputError(f"sampling_params must be an object, not {nested!r:.60}")
        if unknown := nested.keys() - PARAMETERS:
            raise InputError(f"sampling_params has no parameter {min(unknown)!r:.60}")
        own = [*nested.items(), *row.columns.items()]
        given = {name: x for name, x in own if name in PARAMETERS and x is not None}
        return self._usual | {"seed": row.seed} | given

    def first_prompt(self, row: Row) -> tuple[Any, list[str]]:
        """The prompt; and, if there are later turns, the user's message in every turn."""
        kind, value = read_prompt(row.columns, self._job.prompt_column)
        if kind == "prompt_token_ids":
            return {kind: value}, []
        if kind == "messages":
            return self._chat(row, value), []
        if kind == "turns":
            if not (isinstance(value, list) and value and all(isinstance(x, str) for x in value)):
                raise InputError(f"turns must be a list of texts, not {value!r:.60}")
            return self._chat(row, [_said("user", value[0])]), value
        if not isinstance(value, str):
            raise InputError(f"a prompt must be text, messages or token ids, not {value!r:.60}")
        if not value:
            raise InputError("the prompt is empty")
        chat = self._job.chat or self._job.system is not None
        return self._chat(row, [_said("user", value)]) if chat else value, []

    def ask(
        self, row: Row, params: SamplingParams
    ) -> Generator[Asks, list[RequestOutput], list[list[RequestOutput]]]:
        """For each sample, its turns; each of those has that one output."""
        prompt, turns = self.first_prompt(row)
        (first,) = yield [(prompt, params)]
        samples = [[replace(first, outputs=[out])] for out in first.outputs]
        for turn in range(1, len(turns)):
            asks = []
            for earlier in samples:
                messages = [x for pair in zip(turns, earlier, strict=False) for x in _turn(*pair)]
                # Counted down, so that no turn has the seed of another sample.
                seed = sample_seed(earlier[0].outputs[0].seed, 2**64 - turn)
                prompt = self._chat(row, [*messages, _said("user", turns[turn])])
                asks.append((prompt, replace(params, n=1, seed=seed)))
            for earlier, result in zip(samples, (yield asks), strict=True):
                earlier.append(result)
        return samples

    def _chat(self, row: Row, messages: Any) -> dict[str, Any]:
        job = self._job
        own = row.columns.get("chat_template_kwargs") or {}
        if not isinstance(own, Mapping):
            raise InputError(f"chat_template_kwargs must be an object, not {own!r:.60}")
        if job.system is not None and isinstance(messages, list) and messages:
            role = messages[0].get("role") if isinstance(messages[0], Mapping) else None
            messages = [_said("system", job.system)] * (role not in _OPENERS) + messages
        variables = {**job.chat_template_kwargs, **own}
        tools = row.columns.get("tools")
        return self._llm.chat_prompt(messages, tools=tools, chat_template_kwargs=variables)


_OPENERS = ("system", "developer")


def _said(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _turn(question: str, result: RequestOutput) -> list[dict[str, str]]:
    """As in a chat, the reasoning is not sent back."""
    reply = ReplyParser(result.prompt).feed(result.outputs[0].text, last=True)
    return [_said("user", question), _said("assistant", reply.content)]
