"""One output of the engine under test, with what is known about its request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mtp_jax.oracle.conventions import UNKNOWN, Conventions, Rules
from mtp_jax.oracle.their_constraint import TheirConstraint
from mtp_jax.sampling.logits import GREEDY_BELOW
from mtp_jax.sampling.params import SamplingParams


@dataclass(frozen=True, eq=False)
class Output:
    id: str | int
    prompt: list[int]
    tokens: list[int]
    params: SamplingParams
    # One of "row", "flags", "generation config" and "default".
    temperature_source: str = "row"
    logprobs: list[float] | None = None  # NaN at a token for which the engine gave none.
    finish_reason: str | None = None
    retokenised: bool = False  # The engine gave only text, so the tokens are our guess.
    engine: Conventions = UNKNOWN
    engine_source: str = "none"  # One of "row", "flags", "best fit" and "none".
    rules: Rules = UNKNOWN.rules  # Those of `engine`, as the request has changed them.
    filters_stated: bool = True  # Whether the row or the flags gave both top-k and top-p.
    # False if we made the prompt from text or messages, and the reply does not count its tokens.
    prompt_confirmed: bool = True
    unknown: str | None = None  # Why it cannot be judged, as a sentence.
    constraint: TheirConstraint | None = None
    departure: int | None = None  # The first token that the constraint forbids in any engine.
    padding: int = 0  # How many tokens of padding were removed.
    row: Mapping[str, Any] = field(default_factory=dict)  # What it was read from.

    @property
    def greedy(self) -> bool:
        return self.params.temperature < GREEDY_BELOW or self.params.top_k == 1

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the output together."""
        return len(self.prompt) + len(self.tokens)

    @property
    def can_be_scored(self) -> bool:
        return bool(self.tokens) and self.unknown is None
