"""Checks rows against a checkpoint, and settles their sampling parameters. It needs no weights."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, located
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.records import Placed, to_rows
from mtp_jax.oracle.replies import Row
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.text.frontend import Frontend

SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos"),
)
_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
}
_UNKNOWN_RULES = (
    *("response_format", "structured_outputs", "json_schema", "regex", "ebnf", "grammar"),
    *("bad_words", "allowed_token_ids", "use_beam_search", "echo"),
)


def check_sampling(given: Mapping[str, Any]) -> None:
    if unknown := given.keys() - set(SAMPLING):
        raise InputError(f"there is no option or sampling parameter {min(unknown)}")
    replace(SamplingParams(max_tokens=None), **given)


class Reader:
    """`flags` are sampling parameters, and `prompt` a user's message, for rows that lack them."""

    def __init__(
        self, options: Options, flags: Mapping[str, Any], prompt: str | None = None
    ) -> None:
        check_sampling(flags)
        folder = find_folder(options.model, weights=False)
        self.config = read_config(folder, options.hf_overrides)
        self.frontend = Frontend(folder, self.config.vocab_size)
        self.limit = options.max_model_len or self.config.context_length
        self._flags = flags
        self._prompt = prompt

    def outputs(self, records: Iterable[Placed]) -> tuple[list[Output], list[str]]:
        """The outputs, and a line for each request that has only an error."""
        outputs: list[Output] = []
        errors = []
        for place, row in to_rows(records):
            if row.get("error"):
                errors.append(f"{place} holds an error and no output: {row['error']!s:.200}")
                continue
            with located(place):
                outputs.append(self.output(row, len(outputs)))
        return outputs, errors

    def output(self, row: Row, index: int) -> Output:
        name = row.get("id", index)
        reason = row.get("finish_reason")
        if not isinstance(name, str | int) or not isinstance(reason, str | None):
            raise InputError("id must be text or an integer, and finish_reason text")
        prompt = self.prompt(row)
        retokenised = "token_ids" not in row
        tokens = (
            self._retokenised(row) if retokenised else self.frontend.check_ids(row["token_ids"])
        )
        if (length := len(prompt) + len(tokens)) > self.limit:
            raise InputError(f"it has {length} tokens, more than max_model_len={self.limit}")
        logprobs = None if retokenised else _logprobs(row.get("logprobs"), tokens)
        return Output(name, prompt, tokens, *self._params(row), logprobs, reason, retokenised)

    def prompt(self, row: Row) -> list[int]:
        given = row.get("prompt_token_ids", row.get("prompt"))
        if isinstance(given, str):
            return self.frontend.read_prompt(given, self.limit)[1]
        if given is not None:
            return self.frontend.read_ids(given, self.limit)
        if "messages" not in row and self._prompt is None:
            raise InputError(
                "it has no prompt_token_ids, prompt or messages; ask the engine for "
                "return_token_ids, or give --requests or --prompt"
            )
        messages = row.get("messages", [{"role": "user", "content": self._prompt}])
        variables = {"add_generation_prompt": row.get("add_generation_prompt", True)}
        variables |= {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
        template = self.frontend.chat_template
        return template.render(messages, self.limit, variables, "max_model_len")[1]

    def _retokenised(self, row: Row) -> list[int]:
        if not isinstance(text := row.get("text"), str):
            raise InputError(
                "it has no token_ids, nor its whole text; ask the engine for return_token_ids"
            )
        return self.frontend.need_tokenizer("text").encode(text, self.limit, templated=True)

    def _params(self, row: Row) -> tuple[SamplingParams, str]:
        sources: dict[str, Mapping[str, Any]] = {
            "default": {"temperature": 1.0},
            "generation config": self.frontend.sampling_defaults | {"max_tokens": None},
            "flags": self._flags,
            "row": {_ALIASES.get(key, key): value for key, value in row.items()},
        }
        for name in _UNKNOWN_RULES:
            if row.get(name) and row[name] != {"type": "text"}:
                raise InputError(f"output that was made with {name} cannot be verified")
        given = {key: x[key] for x in sources.values() for key in SAMPLING if key in x}
        params = SamplingParams(**given)
        self.frontend.check_ids([*(params.stop_token_ids or ()), *(params.logit_bias or ())])
        return params, [name for name, one in sources.items() if "temperature" in one][-1]


def _logprobs(given: Any, tokens: list[int]) -> list[float] | None:
    """Each is a number, or a map from token ids as in vLLM's Python interface."""
    if given is None or isinstance(given, int) or (given == [] and tokens):
        return None  # A count is the request's parameter of that name.
    if not isinstance(given, list) or len(given) != len(tokens):
        raise InputError(f"logprobs must be a list with an entry for each of {len(tokens)} tokens")
    values = []
    for entry, token in zip(given, tokens, strict=True):
        if isinstance(entry, Mapping):
            entry = entry.get(token, entry.get(str(token), entry))
            entry = entry["logprob"] if isinstance(entry, Mapping) else entry
        if isinstance(entry, bool) or not isinstance(entry, Real | None):
            raise InputError(f"a log-probability must be a number or null, not {entry!r:.60}")
        # An engine's own NaN is as wrong as a value can be; ours stands for one left out.
        values.append(math.nan if entry is None else math.inf if entry != entry else float(entry))
    return values
