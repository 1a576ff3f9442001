"""Turns a request's body into prompts and sampling parameters."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from mtp_jax import LLM, InputError, SamplingParams
from mtp_serve import schema
from mtp_serve.errors import ApiError

_SAMPLING = schema.Sampling.model_fields.keys() - schema.Body.model_fields.keys()


@dataclass(frozen=True)
class Job:
    """One prompt of a request, as `LLM.add_request` takes it."""

    prompt: dict[str, Any]
    params: SamplingParams


@contextmanager
def as_bad_request(param: str | None = None) -> Iterator[None]:
    """Turn an InputError into a 400. Any other error is a bug, and passes through.

    The 400 blames the sampling parameter that the message starts with, or else `param`.
    """
    try:
        yield
    except InputError as error:
        named = str(error).replace("=", " ").partition(" ")[0]
        raise ApiError(400, str(error), named if named in _SAMPLING else param) from None


@dataclass(frozen=True)
class RequestReader:
    """Has a method for each route. None of them takes the engine's lock, so steps go on."""

    llm: LLM
    names: Sequence[str]  # The names that the model is served under. Replies give the first.
    template_defaults: Mapping[str, Any] = field(default_factory=dict)

    def check_model(self, body: schema.Body) -> None:
        if body.model and body.model not in self.names:
            served = ", ".join(self.names)
            raise ApiError(404, f"there is no model {body.model!r:.100}; only {served}", "model")

    def completion(self, body: schema.Completion) -> list[Job]:
        given: Any = body.prompt
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        prompts = given if several else [given]
        if len(prompts) * body.n > schema.MAX_SAMPLES:
            raise ApiError(400, f"prompts times n must be at most {schema.MAX_SAMPLES}", "n")
        overrides: dict[str, Any] = {"logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            overrides["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        if body.echo and body.max_tokens == 0:
            overrides["max_tokens"] = 1  # The answer leaves it out.
        with as_bad_request("prompt"):
            return [
                self._job(body, self._prompt(body, one), overrides, default_max_tokens=16)
                for one in prompts
            ]

    def chat(self, body: schema.Chat) -> list[Job]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        overrides: dict[str, Any] = {"logprobs": body.top_logprobs} if body.logprobs else {}
        if body.max_completion_tokens is not None:
            overrides["max_tokens"] = body.max_completion_tokens
        with as_bad_request("messages"):
            return [self._job(body, self._chat_prompt(body), overrides, default_max_tokens=None)]

    def tokenize(self, body: schema.Tokenize) -> dict[str, Any]:
        """Text longer than `max_model_len` is allowed, since clients ask so as to truncate it."""
        llm = self.llm
        limit = max(schema.MAX_TOKENIZED, self.llm.max_model_len)
        if (body.prompt is None) == (body.messages is None):
            raise ApiError(400, "give either prompt or messages", "prompt")
        if body.messages is not None and body.add_special_tokens:
            raise ApiError(400, "add_special_tokens is for a prompt only", "add_special_tokens")
        with as_bad_request():
            if body.prompt is None:
                ids = self._chat_prompt(body, limit)["prompt_token_ids"]
            else:
                special = body.add_special_tokens is not False
                ids = llm.tokenize(body.prompt, add_special_tokens=special, limit=limit)
        texts = [llm.detokenize([token]) for token in ids] if body.return_token_strs else None
        return {
            "count": len(ids),
            "max_model_len": llm.max_model_len,
            "tokens": ids,
            "token_strs": texts,
        }

    def detokenize(self, body: schema.Detokenize) -> dict[str, Any]:
        with as_bad_request("tokens"):
            return {"prompt": self.llm.detokenize(body.tokens)}

    def _prompt(self, body: schema.Completion, given: str | list[int]) -> dict[str, Any]:
        if isinstance(given, str):
            ids = self.llm.tokenize(given, add_special_tokens=body.add_special_tokens)
            return {"prompt": given, "prompt_token_ids": ids}
        limit = self.llm.max_model_len
        if len(given) > limit:
            raise InputError(f"the prompt has {len(given)} tokens, more than max_model_len={limit}")
        text = self.llm.detokenize(given) if body.echo else None
        return {"prompt": text, "prompt_token_ids": given}

    def _chat_prompt(
        self, body: schema.Chat | schema.Tokenize, limit: int | None = None
    ) -> dict[str, Any]:
        return self.llm.chat_prompt(
            body.messages or [],
            add_generation_prompt=body.add_generation_prompt,
            tools=body.tools,
            chat_template_kwargs={**self.template_defaults, **(body.chat_template_kwargs or {})},
            limit=limit,
        )

    def _job(
        self,
        body: schema.Generation,
        prompt: dict[str, Any],
        overrides: dict[str, Any],
        default_max_tokens: int | None,
    ) -> Job:
        if body.stream_options and not body.stream:
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")
        given = {
            name: getattr(body, name) for name in _SAMPLING & body.model_fields_set
        } | overrides
        given.setdefault("seed", secrets.randbits(53))  # JavaScript would round a longer one.
        defaults = self.llm.get_default_sampling_params(max_tokens=default_max_tokens)
        params = replace(defaults, **given)
        length = len(prompt["prompt_token_ids"])
        limit = self.llm.max_model_len
        wanted = given.get("max_tokens", params.min_tokens)
        if wanted and length + wanted > limit:
            name = "max_tokens" if "max_tokens" in given else "min_tokens"
            raise InputError(
                f"{name}={wanted} and the prompt's {length} tokens exceed max_model_len={limit}"
            )
        return Job(prompt | {"cache_salt": body.cache_salt}, params)
