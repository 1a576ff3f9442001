"""Turns a request's body into prompts and sampling parameters."""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from mtp_jax import LLM, InputError, SamplingParams, StructuredOutputsParams
from mtp_serve import limits, schema
from mtp_serve.errors import CONTEXT_IS_FULL, ApiError
from mtp_serve.tools import with_plain_calls

_SAMPLING = schema.Sampling.model_fields.keys() - schema.Body.model_fields.keys()
_BLAMED = {*_SAMPLING, "response_format", "tool_choice", "tools", "continue_final_message"}
_NAMES_THE_CONTEXT = re.compile(r"max_model_len=(\d+)")


class Budget:
    """Bounds the products of a request's parts, before any work is done that they multiply.

    `weight` counts the entries that the request will hold from the start.
    """

    def __init__(self, body: schema.Generation, prompts: int, top: int | None) -> None:
        """Each output token is reported with `top` others, unless that is None."""
        self._samples = prompts * body.n
        _require("prompts times n", self._samples, limits.MAX_SAMPLES, "n")
        sizes = {
            "logit_bias": len(body.logit_bias or ()),
            "allowed_token_ids": len(body.allowed_token_ids or ()),
            "bad_words": sum(map(len, body.bad_words or ())),
        }
        self.weight = prompts * sum(sizes.values())
        largest = max(sizes, key=sizes.__getitem__)
        product = f"prompts times the entries of {', '.join(sizes)}"
        _require(product, self.weight, limits.MAX_PARAMETER_ENTRIES, largest)

        echo = isinstance(body, schema.Completion) and body.echo
        self._per_output_token = 0 if top is None else 1 + top
        listed = 0 if body.prompt_logprobs is None else 1 + body.prompt_logprobs
        self._per_prompt_token = listed + echo * self._per_output_token
        # A whole chat gives its prompt once. Any other answer repeats it in each choice.
        is_once = isinstance(body, schema.Chat) and not body.stream
        is_repeated = (echo or listed or body.return_token_ids) and not is_once
        self._copies = body.n if is_repeated else 1
        self._prompt_tokens = 0

    def add_prompt(self, length: int) -> None:
        self._prompt_tokens += length * self._copies
        self.weight += length * self._copies * self._per_prompt_token
        product = "the prompts' tokens" + " times n" * (self._copies > 1)
        _require(product, self._prompt_tokens, limits.MAX_PROMPT_TOKENS, "prompt")
        self.require_room(0)

    @property
    def most_tokens(self) -> int:
        """The longest that each sample's output may be."""
        most = limits.MAX_OUTPUT_TOKENS
        if self._per_output_token:
            most = (limits.MAX_LOGPROBS - self._prompt_logprobs) // self._per_output_token
        return max(most // self._samples, 1)

    def require_room(self, max_tokens: int) -> None:
        tokens = self._samples * max_tokens
        _require("prompts times n times max_tokens", tokens, limits.MAX_OUTPUT_TOKENS, "max_tokens")
        logprobs = self._prompt_logprobs + tokens * self._per_output_token
        product = "the log-probabilities in the answer (prompts times n times tokens times entries)"
        _require(product, logprobs, limits.MAX_LOGPROBS, "logprobs")

    @property
    def _prompt_logprobs(self) -> int:
        return self._prompt_tokens * self._per_prompt_token


def _require(product: str, found: int, most: int, param: str) -> None:
    if found > most:
        raise ApiError(400, f"{product} must be at most {most}, not {found}", param)


@dataclass(frozen=True)
class Job:
    """A request's prompts, as `LLM.add_request` takes them, and the parameters of them all."""

    prompts: list[dict[str, Any]]
    params: SamplingParams
    weight: int  # See `Budget`.
    engine_is_seeded: bool

    def __iter__(self) -> Iterator[tuple[dict[str, Any], SamplingParams]]:
        """A random seed gets 53 bits, since JavaScript would round more."""
        for prompt in self.prompts:
            params = copy(self.params)
            if params.seed is None and not self.engine_is_seeded:
                params.seed = secrets.randbits(53)
            yield prompt, params


@contextmanager
def as_bad_request(param: str | None = None) -> Iterator[None]:
    """Turn an InputError into a 400. Any other error is a bug, and passes through.

    The 400 blames the parameter that the message starts with, or else `param`.
    """
    try:
        yield
    except InputError as error:
        message = str(error)
        named = re.split("[ =:']", message, maxsplit=1)[0]
        if context := _NAMES_THE_CONTEXT.search(message):
            message = f"{CONTEXT_IS_FULL} {context[1]} tokens. However, {message}."
        raise ApiError(400, message, named if named in _BLAMED else param) from None


@dataclass(frozen=True)
class RequestReader:
    """Has a method for each route. None of them takes the engine's lock, so steps go on."""

    llm: LLM
    names: Sequence[str]  # The names that the model is served under. Replies give the first.
    template_defaults: Mapping[str, Any] = field(default_factory=dict)
    engine_is_seeded: bool = False  # Whether `llm` gives a seed to each request that has none.
    effort_map: Mapping[str, str] = field(default_factory=dict)  # Replaces a request's effort.

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            served = ", ".join(self.names)
            raise ApiError(404, f"there is no model {name!r:.100}; only {served}", "model")

    def completion(self, body: schema.Completion) -> Job:
        given: Any = body.prompt
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        budget = Budget(body, len(given) if several else 1, body.logprobs)
        overrides: dict[str, Any] = {"logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            overrides["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        if body.echo and body.max_tokens == 0:
            overrides["max_tokens"] = 1  # The answer leaves it out.
        with as_bad_request("prompt"):
            prompts = (self._prompt(body, one) for one in (given if several else [given]))
            return self._job(body, prompts, budget, overrides, default_max_tokens=16)

    def chat(self, body: schema.Chat) -> Job:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        overrides: dict[str, Any] = {"logprobs": body.top_logprobs} if body.logprobs else {}
        if body.max_completion_tokens is not None:
            overrides["max_tokens"] = body.max_completion_tokens
        budget = Budget(body, 1, overrides.get("logprobs"))
        with as_bad_request("messages"):
            prompts = [self._truncated(body, self._chat_prompt(body, self._limit(body)))]
            return self._job(body, prompts, budget, overrides, default_max_tokens=None)

    def count_tokens(self, body: schema.Chat) -> int:
        with as_bad_request("messages"):
            return len(self._chat_prompt(body, self._most_tokenized)["prompt_token_ids"])

    @property
    def _most_tokenized(self) -> int:
        """Text longer than `max_model_len` is allowed, since clients ask so as to truncate it."""
        return max(limits.MAX_TOKENIZED, self.llm.max_model_len)

    def tokenizer_info(self) -> dict[str, Any]:
        with as_bad_request():
            tokenizer = self.llm.get_tokenizer()
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **tokenizer.init_kwargs}
        return settings | {"chat_template": tokenizer.chat_template}

    def tokenize(self, body: schema.Tokenize) -> dict[str, Any]:
        llm = self.llm
        limit = self._most_tokenized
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
        texts = {token: llm.detokenize([token]) for token in set(ids) if body.return_token_strs}
        return {
            "count": len(ids),
            "max_model_len": llm.max_model_len,
            "tokens": ids,
            "token_strs": [texts[token] for token in ids] if body.return_token_strs else None,
        }

    def detokenize(self, body: schema.Detokenize) -> dict[str, Any]:
        with as_bad_request("tokens"):
            return {"prompt": self.llm.detokenize(body.tokens)}

    def _limit(self, body: schema.Generation) -> int | None:
        """The most tokens that a prompt may have before it is truncated, if it is to be."""
        return None if body.truncate_prompt_tokens is None else self._most_tokenized

    def _prompt(self, body: schema.Completion, given: str | list[int]) -> dict[str, Any]:
        if isinstance(given, str):
            special = body.add_special_tokens
            ids = self.llm.tokenize(given, add_special_tokens=special, limit=self._limit(body))
            added = self.llm.tokenize("") if special and self._limit(body) else []
            return self._truncated(body, {"prompt": given, "prompt_token_ids": ids}, added)
        ids = self._truncated(body, {"prompt_token_ids": given})["prompt_token_ids"]
        limit = self.llm.max_model_len
        if len(ids) > limit:
            raise InputError(f"the prompt has {len(ids)} tokens, more than max_model_len={limit}")
        return {"prompt": self.llm.detokenize(ids) if body.echo else None, "prompt_token_ids": ids}

    def _truncated(
        self, body: schema.Generation, prompt: dict[str, Any], added: Sequence[int] = ()
    ) -> dict[str, Any]:
        """As in vLLM, the tokens that the tokenizer has `added` at the start are kept."""
        most, ids = body.truncate_prompt_tokens, prompt["prompt_token_ids"]
        most = self.llm.max_model_len - 1 if most == -1 else most
        if most is None or len(ids) <= most:
            return prompt
        start = list(takewhile(added.__contains__, ids[: min(len(added), most)]))
        kept = ids[:most]
        if body.truncation_side == "left":
            kept = start + ids[len(ids) - most + len(start) :]
        text = {"prompt": self.llm.detokenize(kept[len(start) :])} if "prompt" in prompt else {}
        return text | {"prompt_token_ids": kept}

    def _chat_prompt(
        self, body: schema.Chat | schema.Tokenize, limit: int | None = None
    ) -> dict[str, Any]:
        """As in vLLM, the effort and the verbosity are for the template to interpret."""
        variables = dict(self.template_defaults)
        if asked := body.reasoning_effort:
            effort = self.effort_map.get(asked, asked)
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        stated = {"verbosity": body.verbosity, "enable_thinking": body.enable_thinking}
        variables |= {name: value for name, value in stated.items() if value is not None}
        continues = body.continue_final_message
        is_stated = "add_generation_prompt" in body.model_fields_set
        return self.llm.chat_prompt(
            list(map(with_plain_calls, body.messages or ())),
            add_generation_prompt=body.add_generation_prompt if is_stated else not continues,
            continue_final_message=continues,
            # Only with some tool at its head does a template teach how to call one.
            tools=body.toolbox.shown or body.toolbox.callable or None,
            chat_template_kwargs=variables | (body.chat_template_kwargs or {}),
            limit=limit,
        )

    def _job(
        self,
        body: schema.Generation,
        prompts: Iterable[dict[str, Any]],
        budget: Budget,
        overrides: dict[str, Any],
        default_max_tokens: int | None,
    ) -> Job:
        if body.stream_options and not body.stream:
            raise ApiError(400, "stream_options needs stream to be true", "stream_options")
        given = {name: getattr(body, name) for name in _SAMPLING & body.model_fields_set}
        given |= overrides
        calling = body.calling if isinstance(body, schema.Chat) else {}
        given["structured_outputs"] = StructuredOutputsParams.from_request(dict(body) | calling)
        defaults = self.llm.get_default_sampling_params(max_tokens=default_max_tokens)
        params = replace(defaults, **given)
        least = params.min_tokens
        limit = self.llm.max_model_len
        salted = []
        room = 0  # An answer ends where the context does, whatever `max_tokens` says.
        for prompt in prompts:
            length = len(prompt["prompt_token_ids"])
            if length + least > limit:
                raise InputError(
                    f"min_tokens={least} and the prompt's {length} tokens exceed "
                    f"max_model_len={limit}"
                )
            room = max(room, limit - length)
            budget.add_prompt(length)
            salted.append(prompt | {"cache_salt": body.cache_salt})
        budget.require_room(min(given.get("max_tokens", least), room))
        if budget.most_tokens < (params.max_tokens or limit):
            params.max_tokens = budget.most_tokens
        return Job(salted, params, budget.weight, self.engine_is_seeded)
