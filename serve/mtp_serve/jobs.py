"""From a request's body to prompts and sampling parameters."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from mtp_jax import LLM, SamplingParams
from mtp_serve import schema
from mtp_serve.errors import ApiError

_SAMPLING = schema.Sampling.model_fields.keys() - schema.Body.model_fields.keys()


@dataclass(frozen=True)
class Job:
    prompt: dict[str, Any]
    params: SamplingParams


@contextmanager
def refusing(param: str | None = None) -> Iterator[None]:
    """The library refuses bad input with a ValueError, which mostly starts with its name."""
    try:
        yield
    except ValueError as error:
        named = str(error).replace("=", " ").partition(" ")[0]
        raise ApiError(400, str(error), named if named in _SAMPLING else param) from None


@dataclass(frozen=True)
class Reader:
    """It never waits for the engine, so it can run beside it."""

    llm: LLM
    names: Sequence[str]  # That the model is served under; replies give the first.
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
        changes: dict[str, Any] = {"logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            changes["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        if body.echo and body.max_tokens == 0:
            changes["max_tokens"] = 1  # The answer leaves it out.
        with refusing("prompt"):
            return [self._job(body, self._prompt(body, one), changes, 16) for one in prompts]

    def chat(self, body: schema.Chat) -> list[Job]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        changes: dict[str, Any] = {"logprobs": body.top_logprobs} if body.logprobs else {}
        if body.max_completion_tokens is not None:
            changes["max_tokens"] = body.max_completion_tokens
        with refusing("messages"):
            return [self._job(body, self._templated(body), changes, None)]

    def tokenize(self, body: schema.Tokenize) -> dict[str, Any]:
        """It counts past `max_model_len`, since that is how a client finds what to cut."""
        llm = self.llm
        limit = max(schema.MAX_TOKENIZED, self.llm.max_model_len)
        if (body.prompt is None) == (body.messages is None):
            raise ApiError(400, "give either prompt or messages", "prompt")
        if body.messages is not None and body.add_special_tokens:
            raise ApiError(400, "add_special_tokens is for a prompt only", "add_special_tokens")
        with refusing():
            if body.prompt is None:
                ids = self._templated(body, limit)["prompt_token_ids"]
            else:
                special = body.add_special_tokens is not False
                ids = llm.tokenize(body.prompt, add_special_tokens=special, limit=limit)
        texts = [llm.detokenize([token]) for token in ids] if body.return_token_strs else None
        counts = {"count": len(ids), "max_model_len": llm.max_model_len}
        return counts | {"tokens": ids, "token_strs": texts}

    def detokenize(self, body: schema.Detokenize) -> dict[str, Any]:
        with refusing("tokens"):
            return {"prompt": self.llm.detokenize(body.tokens)}

    def _prompt(self, body: schema.Completion, given: str | list[int]) -> dict[str, Any]:
        if isinstance(given, str):
            ids = self.llm.tokenize(given, add_special_tokens=body.add_special_tokens)
            return {"prompt": given, "prompt_token_ids": ids}
        if len(given) > (most := self.llm.max_model_len):
            raise ValueError(f"the prompt has {len(given)} tokens, more than max_model_len={most}")
        text = self.llm.detokenize(given) if body.echo else None
        return {"prompt": text, "prompt_token_ids": given}

    def _templated(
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
        changes: dict[str, Any],
        usual_length: int | None,
    ) -> Job:
        if body.stream_options and not body.stream:
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")
        given = {name: getattr(body, name) for name in _SAMPLING & body.model_fields_set} | changes
        given.setdefault("seed", secrets.randbits(53))  # JavaScript would round a longer one.
        params = replace(self.llm.get_default_sampling_params(max_tokens=usual_length), **given)
        length = len(prompt["prompt_token_ids"])
        most = self.llm.max_model_len
        if (wanted := given.get("max_tokens", params.min_tokens)) and length + wanted > most:
            name = "max_tokens" if "max_tokens" in given else "min_tokens"
            raise ValueError(
                f"{name}={wanted} and the prompt's {length} tokens exceed max_model_len={most}"
            )
        return Job(prompt | {"cache_salt": body.cache_salt}, params)
