"""Sampling parameters, with vLLM's names and meanings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtp_jax.errors import InputError, require_bool, require_int, require_real
from mtp_jax.ops.logprobs import MAX_LOGPROBS

MAX_SAMPLES = 16384
MAX_STOPS = 1024


@dataclass(kw_only=True)
class SamplingParams:
    """How to choose a request's tokens, when to stop, and what to report. See docs/usage.md."""

    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    trace: bool = False

    def __post_init__(self) -> None:
        require_int("n", self.n, 1, MAX_SAMPLES)
        require_int("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > require_int(
            "max_tokens", self.max_tokens, 1
        ):
            raise InputError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
        require_real("temperature", self.temperature, 0)
        require_int("top_k", self.top_k, -1)
        require_real("top_p", self.top_p, 0, 1, above=True)
        require_real("min_p", self.min_p, 0, 1)
        require_real("presence_penalty", self.presence_penalty, -2, 2)
        require_real("frequency_penalty", self.frequency_penalty, -2, 2)
        require_real("repetition_penalty", self.repetition_penalty, 0, above=True)
        if self.seed is not None:
            self.seed = require_int("seed", self.seed, -(2**63), 2**64 - 1)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name), 0, MAX_LOGPROBS)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "trace"):
            require_bool(name, getattr(self, name))

        self.stop = _as_list("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise InputError(f"stop must hold strings that are not empty, not {self.stop!r:.60}")
        ids = _as_list("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [require_int("an id in stop_token_ids", token, 0) for token in ids]
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise InputError(f"logit_bias must map ids to numbers, not {self.logit_bias!r:.60}")
            self.logit_bias = dict(_bias(*entry) for entry in self.logit_bias.items())


def _as_list(name: str, values: object) -> list[Any]:
    if values is None:
        return []
    if not isinstance(values, list | tuple | set | frozenset | range) or len(values) > MAX_STOPS:
        raise InputError(f"{name} must be a list of at most {MAX_STOPS}, not {values!r:.60}")
    return sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values)


def _bias(token: object, bias: object) -> tuple[int, float]:
    if isinstance(token, str) and token.isdecimal():  # As it comes out of JSON.
        token = int(token)
    token = require_int("an id in logit_bias", token, 0)
    return token, -math.inf if bias == -math.inf else require_real(
        "a logit_bias", bias, -1e30, 1e30
    )
