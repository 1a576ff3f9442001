"""Drafts that are accepted at a chosen rate, for timing speculation on random weights.

A random MTP head is almost never right. So the head still runs, and costs what it would, but a
script replaces its drafts with the tokens that the target model is known to generate, and corrupts
them from some depth on.
"""

from collections.abc import Iterator, Mapping
from itertools import cycle, islice

from mtp_jax.engine.request import RequestSequence
from mtp_jax.limits import MAX_BLOCK_DRAFTS

_GOLDEN_RATIO = 0.618034  # Its multiples, modulo 1, shuffle a range evenly.


def correct_draft_counts(acceptance: float, steps: int, skip: int) -> Iterator[int]:
    """Yield, for one step after another, how many of its leading drafts are correct.

    Each draft is correct with probability `acceptance`, given that those before it are. The counts
    are not random draws but `steps` evenly spaced quantiles, shuffled and repeated, so that any
    `steps` in a row have nearly the exact mean. The first `skip` are left out.
    """
    order = sorted(range(steps), key=lambda step: step * _GOLDEN_RATIO % 1)
    for index in islice(cycle(order), skip, None):
        quantile = (index + 0.5) / steps
        yield sum(quantile < acceptance**depth for depth in range(1, MAX_BLOCK_DRAFTS + 1))


class SimulatedDrafts:
    """A script for the engine. `answers` maps each prompt to the tokens that will follow it."""

    def __init__(
        self,
        answers: Mapping[tuple[int, ...], list[int]],
        acceptance: float,
        steps: int,
        vocab_size: int,
    ) -> None:
        self._answers = answers
        self._acceptance = acceptance
        self._steps = steps
        self._vocab_size = vocab_size
        self._counts: dict[RequestSequence, Iterator[int]] = {}
        self._last_count: dict[RequestSequence, int] = {}

    def __call__(self, sequence: RequestSequence) -> list[int]:
        if sequence not in self._counts:
            # Each sequence starts at another place, so that the rows of a batch differ.
            skip = len(self._counts)
            self._counts[sequence] = correct_draft_counts(self._acceptance, self._steps, skip)
        # The engine may not have read the previous step yet, but we know what that step accepts.
        pending = min(self._last_count.get(sequence, 0) + 1, sequence.num_in_flight)
        correct = next(self._counts[sequence])
        self._last_count[sequence] = correct

        start = len(sequence.token_ids) + pending
        drafts = self._answers[tuple(sequence.prompt)][start : start + MAX_BLOCK_DRAFTS]
        drafts += [0] * (MAX_BLOCK_DRAFTS - len(drafts))
        for depth in range(correct, MAX_BLOCK_DRAFTS):
            drafts[depth] = (drafts[depth] + 1) % self._vocab_size
        return drafts
