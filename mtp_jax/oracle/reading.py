"""Checks rows against a checkpoint and works out their sampling parameters, without its weights."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from mtp_jax.checkpoint.folder import read_config
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, located
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.records import LocatedRecord, to_rows
from mtp_jax.sampling.params import Role, SamplingParams, parameter_names
from mtp_jax.text.frontend import Frontend
from mtp_jax.utils.json_fields import JsonObject, optional_object

SAMPLING = parameter_names(Role.TEMPERATURE, Role.FILTER, Role.PENALTY, Role.LENGTH, Role.STOP)
"""The sampling parameters that decide which tokens an output may hold."""

# Other engines' names for our sampling parameters.
_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
}
# Other engines' features that change the output in ways that we cannot reproduce.
_UNSUPPORTED_FEATURES = (
    "response_format",
    "structured_outputs",
    "json_schema",
    "regex",
    "ebnf",
    "grammar",
    "bad_words",
    "allowed_token_ids",
    "use_beam_search",
    "echo",
)


def check_sampling(given: Mapping[str, Any]) -> None:
    """Raise an InputError unless `given` holds only valid parameters that the oracle uses."""
    if unknown := given.keys() - set(SAMPLING):
        raise InputError(f"there is no option or sampling parameter {min(unknown)}")
    replace(SamplingParams(max_tokens=None), **given)


class Reader:
    """Converts rows into checked outputs.

    Args:
        options: They name the checkpoint, and may limit the length of a sequence.
        flags: Sampling parameters for rows that do not state their own.
        prompt: The user's message, for rows that have no prompt.
    """

    def __init__(
        self, options: Options, flags: Mapping[str, Any], prompt: str | None = None
    ) -> None:
        check_sampling(flags)
        folder = options.folder(weights=False)
        self.config = read_config(folder, options.hf_overrides)
        self.frontend = Frontend(folder, self.config.vocab_size)
        self.limit = options.max_model_len or self.config.context_length
        self._flags = flags
        self._prompt = prompt

    def outputs(self, records: Iterable[LocatedRecord]) -> tuple[list[Output], list[str]]:
        """Return the outputs, and a message for each record that holds an error instead."""
        outputs: list[Output] = []
        errors = []
        for place, row in to_rows(records):
            if row.get("error"):
                errors.append(f"{place} holds an error and no output: {row['error']!s:.200}")
                continue
            with located(place):
                outputs.append(self.output(row, len(outputs)))
        return outputs, errors

    def output(self, row: JsonObject, default_id: int) -> Output:
        name = row.get("id", default_id)
        if not isinstance(name, str | int):
            raise InputError(f"id must be text or an integer, not {name!r:.60}")
        finish_reason = row.get("finish_reason")
        if not isinstance(finish_reason, str | None):
            raise InputError(f"finish_reason must be text, not {finish_reason!r:.60}")

        prompt = self.prompt(row)
        retokenised = "token_ids" not in row
        tokens = self._retokenise(row) if retokenised else self.frontend.check_ids(row["token_ids"])
        length = len(prompt) + len(tokens)
        if length > self.limit:
            raise InputError(f"it has {length} tokens, more than max_model_len={self.limit}")

        logprobs = None if retokenised else _read_logprobs(row.get("logprobs"), tokens)
        params, source = self._sampling_params(row)
        return Output(name, prompt, tokens, params, source, logprobs, finish_reason, retokenised)

    def prompt(self, row: JsonObject) -> list[int]:
        """Return the ids of a row's prompt, which it may give as ids, as text or as messages."""
        given = row.get("prompt_token_ids", row.get("prompt"))
        if isinstance(given, str):
            _, ids = self.frontend.read_prompt(given, self.limit)
            return ids
        if given is not None:
            return self.frontend.read_ids(given, self.limit)
        if "messages" not in row and self._prompt is None:
            raise InputError(
                "it has no prompt_token_ids, prompt or messages; ask the engine for "
                "return_token_ids, or give --requests or --prompt"
            )
        messages = row.get("messages", [{"role": "user", "content": self._prompt}])
        variables = {
            "add_generation_prompt": row.get("add_generation_prompt", True),
            "tools": row.get("tools"),
            **optional_object(row, "chat_template_kwargs"),
        }
        template = self.frontend.chat_template
        _, ids = template.render(messages, self.limit, variables, "max_model_len")
        return ids

    def _retokenise(self, row: JsonObject) -> list[int]:
        text = row.get("text")
        if not isinstance(text, str):
            raise InputError(
                "it has neither token_ids nor its whole text; ask the engine for return_token_ids"
            )
        return self.frontend.need_tokenizer("text").encode(text, self.limit, templated=True)

    def _sampling_params(self, row: JsonObject) -> tuple[SamplingParams, str]:
        """Return a row's sampling parameters, and where its temperature came from."""
        for name in _UNSUPPORTED_FEATURES:
            if row.get(name) and row[name] != {"type": "text"}:
                raise InputError(f"output that was made with {name} cannot be verified")

        # Each source overrides those before it.
        sources: dict[str, Mapping[str, Any]] = {
            "default": {"temperature": 1.0},
            "generation config": self.frontend.sampling_defaults | {"max_tokens": None},
            "flags": self._flags,
            "row": {_ALIASES.get(key, key): value for key, value in row.items()},
        }
        given: dict[str, Any] = {}
        for source, values in sources.items():
            given |= {key: values[key] for key in SAMPLING if key in values}
            if "temperature" in values:
                temperature_source = source
        params = SamplingParams(**given)
        self.frontend.check_ids([*(params.stop_token_ids or ()), *(params.logit_bias or ())])
        return params, temperature_source


def _read_logprobs(given: object, tokens: list[int]) -> list[float] | None:
    # An integer is the request's parameter of the same name, which is only a count.
    if given is None or isinstance(given, int):
        return None
    if isinstance(given, list) and tokens and not given:
        return None
    if not isinstance(given, list) or len(given) != len(tokens):
        raise InputError(f"logprobs must be a list with an entry for each of {len(tokens)} tokens")
    return [_read_logprob(entry, token) for entry, token in zip(given, tokens, strict=True)]


def _read_logprob(entry: Any, token: int) -> float:
    """Read a number, a null, or a map from token ids as in vLLM's Python interface."""
    if isinstance(entry, Mapping):
        entry = entry.get(token, entry.get(str(token), entry))
    if isinstance(entry, Mapping):
        entry = entry.get("logprob", entry)
    if entry is None:
        return math.nan
    overflows = isinstance(entry, Integral) and abs(int(entry)) > sys.float_info.max
    if isinstance(entry, bool) or not isinstance(entry, Real) or overflows:
        raise InputError(f"a log-probability must be a number or null, not {entry!r:.60}")
    # NaN means "not given" in an Output, so an engine's own NaN becomes another impossible value.
    return math.inf if math.isnan(entry) else float(entry)
