"""The kinds of traffic that a sweep tries, from the simplest up.

The pydantic annotations check a condition when it is read from a file.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from mtp_jax.errors import InputError
from mtp_jax.oracle.sweep.sizes import MAX_CONCURRENCY, MAX_TOKENS, Sizes

SAMPLED = "sampled"
FILTERED = "sampled, filtered"
PROMPT_LENGTHS = "prompt lengths"
LONG_OUTPUTS = "long outputs"
LONG_PREFILL = "long prefill"

# An engine can mistake a prompt as short as a window of drafts for a decode step. The other lengths
# lie around the sizes of engines' blocks.
_PROMPT_LENGTHS = (
    *range(1, 11),
    *(edge + offset for edge in (16, 128, 256, 544, 1024) for offset in (-1, 0, 1)),
    *range(63, 69),
)
_TURNS = 3
_SHARED_PREFIX = 2048
_SHORT_OUTPUT = 32
_DELAY_TOKENS = 8


@dataclass(frozen=True)
class Probe:
    """One request, or the first turn of one conversation."""

    prompt: list[NonNegativeInt]
    max_tokens: PositiveInt
    ignore_eos: bool = False
    # How many tokens of the condition's filler go before the prompt.
    padding: Annotated[int, Field(ge=0, le=MAX_TOKENS)] = 0


@dataclass(frozen=True)
class Condition:
    """One kind of traffic. Each of `concurrency` clients takes the next probe when it is free."""

    name: str
    probes: Annotated[list[Probe], Field(min_length=1)]
    concurrency: Annotated[int, Field(ge=1, le=MAX_CONCURRENCY)] = 1
    stream: bool = False
    # A later turn's prompt is the previous prompt, the answer to it, and the probe's prompt again.
    turns: Annotated[int, Field(ge=1, le=64)] = 1
    warm: bool = False  # Whether its requests may share entries of the prefix cache.
    filler: list[NonNegativeInt] = field(default_factory=list)  # Repeated to pad the prompts.

    def prompt(self, probe: Probe) -> list[int]:
        return [*islice(cycle(self.filler), probe.padding), *probe.prompt]

    @property
    def recheck(self) -> "Condition":
        """One plain request alone, which shows whether the damage outlasts this condition."""
        return Condition(f"alone after {self.name}", [replace(self.probes[0], padding=0)])


def conditions(prompts: Sequence[list[int]], sizes: Sizes, limit: int) -> Iterator[Condition]:
    """Yield the conditions in order. No prompt and its answer exceed `limit` tokens together."""
    longest = max(map(len, prompts))
    if longest > limit // 2:
        raise InputError(f"a prompt has {longest} tokens, over half the server's limit of {limit}")
    planner = _Planner(prompts, sizes, limit)
    most = sizes.max_concurrency
    two_clients = min(2, most)
    levels = [x for x in range(2, most + 1) if x < 8 or x.bit_count() == 1]
    levels = levels if sizes.every_level else levels[-1:]

    yield planner.concurrent(1)
    yield replace(planner.concurrent(1), name=SAMPLED)
    cold = planner.conversations()
    yield cold
    yield replace(cold, name="turns, warm", warm=True)
    if 2 in levels:
        yield planner.concurrent(2)
    yield planner.prompt_lengths(two_clients)
    yield Condition("streaming", planner.probes(sizes.requests), two_clients, stream=True)
    long_outputs = planner.probes(2, sizes.long_output_tokens, ignore_eos=True)
    yield Condition(LONG_OUTPUTS, long_outputs, two_clients)
    if 3 in levels:
        yield planner.concurrent(3)
    yield planner.long_prefill(min(3, most))
    yield from (planner.concurrent(clients) for clients in levels if clients >= 4)
    yield replace(planner.concurrent(min(4, most)), name=FILTERED)


class _Planner:
    """Builds conditions, taking the prompts in rotation."""

    def __init__(self, prompts: Sequence[list[int]], sizes: Sizes, limit: int) -> None:
        self._prompts = cycle(prompts)
        self._filler = [token for prompt in prompts for token in prompt][:_SHARED_PREFIX]
        self._sizes = sizes
        self._limit = limit
        self._short_output = min(sizes.max_tokens, _SHORT_OUTPUT)

    def probes(
        self, count: int, max_tokens: int | None = None, *, ignore_eos: bool = False
    ) -> list[Probe]:
        max_tokens = self._sizes.max_tokens if max_tokens is None else max_tokens
        return [
            Probe(prompt, min(max_tokens, self._limit - len(prompt)), ignore_eos)
            for prompt in islice(self._prompts, count)
        ]

    def concurrent(self, clients: int) -> Condition:
        probes = self.probes(max(self._sizes.requests, 2 * clients))
        return Condition(f"concurrency {clients}", probes, clients)

    def conversations(self) -> Condition:
        """The shared prefix may fill half of the limit, and the turns divide the other half."""
        padding = min(_SHARED_PREFIX, self._limit // 2)
        half_turn = self._limit // (2 * _TURNS) // 2
        count = max(self._sizes.requests // _TURNS, 2)
        probes = [
            Probe(probe.prompt[-half_turn:], probe.max_tokens, padding=padding)
            for probe in self.probes(count, min(self._sizes.max_tokens, half_turn))
        ]
        return Condition("turns, cold", probes, turns=_TURNS, filler=self._filler)

    def prompt_lengths(self, clients: int) -> Condition:
        probes = []
        for length in sorted(_PROMPT_LENGTHS):
            if length + self._short_output <= self._limit:
                prompt = next(self._prompts)[-length:]
                probes.append(Probe(prompt, self._short_output, padding=length - len(prompt)))
        return Condition(PROMPT_LENGTHS, probes, clients, filler=self._filler)

    def long_prefill(self, clients: int) -> Condition:
        """One long prompt arrives while the other clients are decoding."""
        prompt = next(self._prompts)
        length = min(self._sizes.long_prompt_tokens, self._limit - self._short_output)
        probes = self.probes(clients - 1, ignore_eos=True)
        # The last client sends a brief request first, which gives the others time to start.
        probes += self.probes(1, _DELAY_TOKENS, ignore_eos=True)
        probes.append(Probe(prompt, self._short_output, padding=max(length - len(prompt), 0)))
        probes += self.probes(self._sizes.requests // 2)
        return Condition(LONG_PREFILL, probes, clients, filler=self._filler)
