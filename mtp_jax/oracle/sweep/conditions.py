"""The kinds of traffic that a sweep tries, from the simplest up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from mtp_jax.errors import InputError, located
from mtp_jax.oracle.reading import Reader
from mtp_jax.oracle.records import MAX_BYTES, read_records
from mtp_jax.oracle.sweep.sizes import MAX_CONCURRENCY, MAX_TOKENS, Sizes
from mtp_jax.records.source import opened

_QUESTIONS = (
    "Read the file and return its lines.",
    "Write a function that merges two sorted lists, and explain how it works.",
    "Parse a date such as 1999-12-31, and raise an error if it is not valid.",
    "Why is the sky blue by day and red at sunset?",
    "A train goes 180 km in 2 hours, then 70 km in half an hour. What is its mean speed?",
    "Remove the oldest entries from the cache until it fits its limit.",
    "Write a short story about a lighthouse keeper who finds a map.",
    "Compare TCP and UDP, and say when each is the better choice.",
    "Return the greatest common divisor of two integers.",
    "Translate into French: The museum is closed on Mondays, but the garden stays open.",
    "Send the request, wait for the reply and close the connection.",
    "List the steps of baking bread, with the reason for each.",
    "Walk a tree of folders and yield each file that matches a pattern.",
)
# Up to two more than the most drafts, and around the sizes of engines' blocks.
_LENGTHS = (
    *range(1, 11),
    *(edge + offset for edge in (16, 128, 256, 544, 1024) for offset in (-1, 0, 1)),
    *range(63, 69),
)
_TURNS = 3
_SHARED_PREFIX = 2048
_BRIEF = 8


@dataclass(frozen=True)
class Probe:
    prompt: list[NonNegativeInt]
    max_tokens: PositiveInt
    ignore_eos: bool = False
    # Tokens of the condition's filler that go before the prompt.
    padding: Annotated[int, Field(ge=0, le=MAX_TOKENS)] = 0


@dataclass(frozen=True)
class Condition:
    """`concurrency` clients take the probes in order, each its next when its last is answered."""

    name: str
    probes: Annotated[list[Probe], Field(min_length=1)]
    concurrency: Annotated[int, Field(ge=1, le=MAX_CONCURRENCY)] = 1
    stream: bool = False
    # Each later turn holds the last, its answer and the prompt again.
    turns: Annotated[int, Field(ge=1, le=64)] = 1
    warm: bool = False  # Whether its requests may share cached prefixes.
    filler: list[NonNegativeInt] = field(default_factory=list)

    def prompt(self, probe: Probe) -> list[int]:
        return [*islice(cycle(self.filler), probe.padding), *probe.prompt]

    @property
    def recheck(self) -> "Condition":
        """One plain request alone, which shows whether damage lasts."""
        return Condition(f"alone after {self.name}", [replace(self.probes[0], padding=0)])


def read_prompts(file: Path | None, reader: Reader) -> list[list[int]]:
    """Built-in questions, or a file of them, one to a line; or records as `verify` reads them."""
    if file and file.suffix.lower() in (".json", ".jsonl"):
        records = read_records(file)
    else:
        lines = _lines(file) if file else _QUESTIONS
        records = [
            (f"{file or 'the built-in prompts'}, line {at}", line.strip())
            for at, line in enumerate(lines, 1)
            if line.strip()
        ]
    prompts = []
    for place, record in records:
        with located(place):
            if isinstance(record, str):
                record = {"messages": [{"role": "user", "content": record}]}
            prompts.append(reader.prompt(record.get("body", record)))
    if not prompts:
        raise InputError(f"{file} holds no prompt")
    return prompts


def _lines(file: Path) -> list[str]:
    with opened(file, MAX_BYTES) as source:
        return source.whole().splitlines()


def conditions(prompts: Sequence[list[int]], sizes: Sizes, limit: int) -> Iterator[Condition]:
    """A prompt and its answer never have more than `limit` tokens."""
    if (longest := max(map(len, prompts))) > limit // 2:
        raise InputError(f"a prompt has {longest} tokens, over half the server's limit of {limit}")
    source = cycle(prompts)
    filler = [token for ids in prompts for token in ids][:_SHARED_PREFIX]

    def probes(count: int, tokens: int = sizes.max_tokens, ignore_eos: bool = False) -> list[Probe]:
        return [
            Probe(ids, min(tokens, limit - len(ids)), ignore_eos) for ids in islice(source, count)
        ]

    def crowd(level: int) -> Condition:
        return Condition(f"concurrency {level}", probes(max(sizes.requests, 2 * level)), level)

    yield crowd(1)
    share = limit // (2 * _TURNS)  # Half the limit is the prefix's, and the rest the turns'.
    talks = [
        Probe(x.prompt[-(share // 2) :], x.max_tokens, padding=min(_SHARED_PREFIX, limit // 2))
        for x in probes(max(sizes.requests // _TURNS, 2), min(sizes.max_tokens, share // 2))
    ]
    yield Condition("turns, cold", talks, turns=_TURNS, filler=filler)
    yield Condition("turns, warm", talks, turns=_TURNS, warm=True, filler=filler)

    few = min(2, sizes.max_concurrency)
    brief = min(sizes.max_tokens, 32)
    if few == 2:
        yield crowd(2)
    lengths = [length for length in sorted(_LENGTHS) if length + brief <= limit]
    cut = [
        Probe(ids[-length:], brief, padding=max(length - len(ids), 0))
        for length, ids in zip(lengths, source, strict=False)
    ]
    yield Condition("prompt lengths", cut, few, filler=filler)
    yield Condition("streaming", probes(sizes.requests), few, stream=True)
    yield Condition("long outputs", probes(2, sizes.long_output_tokens, ignore_eos=True), few)

    levels = [*range(3, 9), *(1 << bit for bit in range(4, sizes.max_concurrency.bit_length()))]
    for level in levels:
        if level <= sizes.max_concurrency:
            yield crowd(level)
        if level == 3:
            # The brief request holds the long one back until the others are decoding.
            clients = min(3, sizes.max_concurrency)
            ids = next(source)
            padding = max(min(sizes.long_prompt_tokens, limit - brief) - len(ids), 0)
            mixed = [*probes(clients - 1, ignore_eos=True), *probes(1, _BRIEF, ignore_eos=True)]
            mixed += [Probe(ids, brief, padding=padding), *probes(sizes.requests // 2)]
            yield Condition("long prefill", mixed, clients, filler=filler)
