"""Sampling parameters, with vLLM's names and meanings.

Each one is declared here and nowhere else. The command line's flags, the server's schema, the
columns of a batch, the oracle and the reader of `generation_config.json` derive their lists from
these fields. A parameter that changes the logits also needs its rule in `logits.py`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import Any

from mtp_jax.errors import InputError, require_int, require_real
from mtp_jax.ops.logprobs import MAX_LOGPROBS
from mtp_jax.sampling.structured import StructuredOutputsParams, as_structured
from mtp_jax.utils.settings import check_settings, setting, value_type

MAX_SAMPLES = 16384
MAX_STOPS = 1024
_MAX_ALLOWED_IDS = 1 << 20
_MAX_WORD_CHARACTERS = 1024


class Role(Enum):
    """What a parameter affects, which decides where it is offered. Flags are in this order."""

    SAMPLES = auto()  # How many samples there are, and their random numbers.
    LENGTH = auto()
    TEMPERATURE = auto()
    FILTER = auto()  # Removes unlikely tokens after temperature, so greedy decoding ignores it.
    PENALTY = auto()  # Changes the logits before temperature.
    CONSTRAINT = auto()  # Rules tokens out before temperature.
    STOP = auto()
    REPORT = auto()  # What is returned about the tokens. It never changes them.
    DEBUG = auto()  # Offered only in Python.


def _parameter(
    default: Any,
    role: Role,
    help: str,
    *,
    has_flag: bool = True,
    in_generation_config: bool = False,
    **check: Any,
) -> Any:
    """Declare a parameter. `check` holds its bounds or its check, as `setting` takes them."""
    return setting(
        default,
        help,
        role=role,
        has_flag=has_flag,
        in_generation_config=in_generation_config,
        in_requests=role is not Role.DEBUG,
        **check,
    )


def _check_list(name: str, values: object, most: int = MAX_STOPS) -> list[Any]:
    if not isinstance(values, list | tuple | set | frozenset | range) or len(values) > most:
        raise InputError(f"{name} must be a list of at most {most}, not {values!r:.60}")
    return sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values)


def _check_strings(name: str, value: object) -> list[str]:
    strings = [value] if isinstance(value, str) else _check_list(name, value)
    if not all(isinstance(string, str) and string for string in strings):
        raise InputError(f"{name} must hold strings that are not empty, not {strings!r:.60}")
    return strings


def _check_token_ids(name: str, value: object) -> list[int]:
    return [require_int(f"an id in {name}", token, 0) for token in _check_list(name, value)]


def _check_allowed_ids(name: str, value: object) -> list[int]:
    ids = _check_list(name, value, _MAX_ALLOWED_IDS)
    if not ids:
        raise InputError(f"{name} is empty, which leaves no token to choose")
    return [require_int(f"an id in {name}", token, 0) for token in ids]


def _check_words(name: str, value: object) -> list[str]:
    words = _check_strings(name, _check_list(name, value))
    if any(word.isspace() or len(word) > _MAX_WORD_CHARACTERS for word in words):
        raise InputError(
            f"{name} must not be blank, or longer than {_MAX_WORD_CHARACTERS} characters"
        )
    return words


def _check_budget(name: str, value: object) -> int | None:
    budget = require_int(name, value, -1)
    return None if budget == -1 else budget


def _check_biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must map ids to numbers, not {value!r:.60}")
    biases = {}
    for token, bias in value.items():
        # The keys of a JSON object are strings. A longer one is no id, and int() may refuse it.
        if isinstance(token, str) and token.isdecimal() and len(token) < 100:
            token = int(token)
        token = require_int(f"an id in {name}", token, 0)
        if bias == -math.inf:
            biases[token] = -math.inf
        else:
            biases[token] = require_real(f"a {name}", bias, -1e30, 1e30)
    return biases


@dataclass(kw_only=True)
class SamplingParams:
    """How to choose a request's tokens, when to stop, and what to report. See docs/usage.md."""

    n: int = _parameter(
        1, Role.SAMPLES, "The number of samples of each prompt.", ge=1, le=MAX_SAMPLES
    )
    max_tokens: int | None = _parameter(16, Role.LENGTH, "The most tokens in an answer.", ge=1)
    min_tokens: int = _parameter(0, Role.LENGTH, "The fewest tokens in an answer.", ge=0)
    temperature: float = _parameter(
        1.0,
        Role.TEMPERATURE,
        "Divide the logits by this; 0 is greedy.",
        ge=0,
        in_generation_config=True,
    )
    top_k: int = _parameter(
        0,
        Role.FILTER,
        "Keep this many of the most likely tokens; 0 or -1 keeps all.",
        ge=-1,
        in_generation_config=True,
    )
    top_p: float = _parameter(
        1.0,
        Role.FILTER,
        "Keep the most likely tokens whose probabilities add up to this.",
        gt=0,
        le=1,
        in_generation_config=True,
    )
    min_p: float = _parameter(
        0.0,
        Role.FILTER,
        "Keep the tokens whose probability is at least this fraction of the highest.",
        ge=0,
        le=1,
        in_generation_config=True,
    )
    seed: int | None = _parameter(
        None,
        Role.SAMPLES,
        "The seed of the sampling noise. Default: a random one.",
        ge=-(2**63),
        le=2**64 - 1,
        has_flag=False,  # Each command has a --seed of its own.
    )
    stop: str | Sequence[str] | None = _parameter(
        None, Role.STOP, "End the answer at this text; repeatable.", check=_check_strings
    )
    stop_token_ids: Sequence[int] | None = _parameter(
        None,
        Role.STOP,
        "End the answer at any of these tokens.",
        check=_check_token_ids,
        has_flag=False,
    )
    ignore_eos: bool = _parameter(False, Role.STOP, "Continue past an end-of-sequence token.")
    include_stop_str_in_output: bool = _parameter(
        False, Role.REPORT, "Keep the stop string in the text.", has_flag=False
    )
    skip_special_tokens: bool = _parameter(
        True, Role.REPORT, "Leave special tokens out of the text.", has_flag=False
    )
    presence_penalty: float = _parameter(
        0.0,
        Role.PENALTY,
        "Subtract this from the logit of each token that is already in the answer.",
        ge=-2,
        le=2,
        in_generation_config=True,
    )
    frequency_penalty: float = _parameter(
        0.0,
        Role.PENALTY,
        "Subtract this from a token's logit once for each time that it is in the answer.",
        ge=-2,
        le=2,
    )
    repetition_penalty: float = _parameter(
        1.0,
        Role.PENALTY,
        "Penalise the tokens of the prompt and the answer by this factor; 1 is off.",
        gt=0,
        in_generation_config=True,
    )
    logit_bias: Mapping[int, float] | None = _parameter(
        None,
        Role.PENALTY,
        "Add a number to the logit of each of these token ids.",
        check=_check_biases,
        has_flag=False,
    )
    structured_outputs: StructuredOutputsParams | None = _parameter(  # noqa: RUF009
        None,
        Role.CONSTRAINT,
        "The form that the answer must have.",
        check=as_structured,
        has_flag=False,
    )
    thinking_token_budget: int | None = _parameter(
        None,
        Role.CONSTRAINT,
        "Close the reasoning after this many tokens; -1 is no limit.",
        ge=-1,
        check=_check_budget,
    )
    bad_words: Sequence[str] | None = _parameter(
        None, Role.CONSTRAINT, "Never write these words.", check=_check_words, has_flag=False
    )
    allowed_token_ids: Sequence[int] | None = _parameter(
        None,
        Role.CONSTRAINT,
        "Write only these tokens.",
        check=_check_allowed_ids,
        has_flag=False,
    )
    logprobs: int | None = _parameter(
        None,
        Role.REPORT,
        "Report each token's log-probability, and those of this many top tokens.",
        ge=0,
        le=MAX_LOGPROBS,
    )
    prompt_logprobs: int | None = _parameter(
        None,
        Role.REPORT,
        "Report each prompt token's log-probability, and those of this many top tokens.",
        ge=0,
        le=MAX_LOGPROBS,
    )
    routed_experts_prompt_start: int = _parameter(
        0, Role.REPORT, "Leave so many tokens out of the routed experts.", has_flag=False, ge=0
    )
    trace: bool = _parameter(
        False, Role.DEBUG, "Record the drafts of each decode step.", has_flag=False
    )

    def __post_init__(self) -> None:
        check_settings(self)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
        if self.structured_outputs and self.ignore_eos:
            raise InputError("ignore_eos cannot be used with structured_outputs, which must end")
        self.stop = self.stop or []
        self.stop_token_ids = self.stop_token_ids or []


PARAMETER_FIELDS = {declared.name: declared for declared in fields(SamplingParams)}

PARAMETER_TYPES = {
    name: value_type(declared)
    for name, declared in PARAMETER_FIELDS.items()
    if declared.metadata["in_requests"]
}
"""The parameters that a row of a file may set, each with its annotation less the `| None`."""


def parameter_names(*roles: Role) -> tuple[str, ...]:
    """The names of the parameters that have these roles, role by role."""
    names: list[str] = []
    for role in roles:
        names += [name for name, one in PARAMETER_FIELDS.items() if one.metadata["role"] is role]
    return tuple(names)


def generation_config_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that a checkpoint's `generation_config.json` sets. They are not checked."""
    defaults = {
        name: config[name]
        for name, declared in PARAMETER_FIELDS.items()
        if declared.metadata["in_generation_config"] and config.get(name) is not None
    }
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if config.get("max_new_tokens") is not None:
        defaults["max_tokens"] = config["max_new_tokens"]
    return defaults
