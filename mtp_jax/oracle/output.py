"""One output of the engine under test, with what is known about its request."""

from dataclasses import dataclass

from mtp_jax.sampling.logits import GREEDY_BELOW
from mtp_jax.sampling.params import SamplingParams


@dataclass(frozen=True, eq=False)
class Output:
    id: str | int
    prompt: list[int]
    tokens: list[int]
    params: SamplingParams
    temperature_source: str = "row"  # One of "row", "flags", "generation config" and "default".
    logprobs: list[float] | None = None  # NaN at a token for which the engine gave none.
    finish_reason: str | None = None
    retokenised: bool = False  # The engine gave only text, so the tokens are our guess.

    @property
    def greedy(self) -> bool:
        return self.params.temperature < GREEDY_BELOW or self.params.top_k == 1

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the output together."""
        return len(self.prompt) + len(self.tokens)
