"""One output of another engine, with what is known of how it was asked for."""

from dataclasses import dataclass

from mtp_jax.sampling.logits import GREEDY_BELOW
from mtp_jax.sampling.params import SamplingParams


@dataclass(frozen=True, eq=False)
class Output:
    id: str | int
    prompt: list[int]
    tokens: list[int]
    params: SamplingParams
    source: str = "row"  # Of its temperature: "row", "flags", "generation config" or "default".
    logprobs: list[float] | None = None  # NaN where the engine gave none.
    finish_reason: str | None = None
    retokenised: bool = False

    @property
    def greedy(self) -> bool:
        return self.params.temperature < GREEDY_BELOW or self.params.top_k == 1

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)
