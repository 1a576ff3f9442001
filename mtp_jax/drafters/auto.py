"""Chooses k, the number of drafts, for each step under `num_speculative_tokens="auto"`.

It picks the k with the least expected time for each token, from measured step times and acceptance
rates. Drafts cannot change an output, so the choice affects only speed.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal

import numpy as np

Drafts = int | Literal["auto"]
AUTO: Final = "auto"
CHOICES = (0, 2, 4)
"""The values that "auto" tries. Each is a program to compile for every batch size."""
_BLOCK_CHOICES = (3, 7)  # With the target model's own token, they fill a power of two.

# Acceptance is counted twice, with a slow and a fast exponential decay for each step. The fast
# counts replace the slow ones when they differ by more than `_SURPRISE` standard errors.
_SLOW_DECAY = 0.96
_FAST_DECAY = 0.8
_SURPRISE = 1.6
# An optimistic prior on the acceptance rate. It takes over as the counts decay at k = 0, and so
# makes sure that drafting is tried again.
_PRIOR_RATE = 0.9
_PRIOR_WEIGHT = 0.3
# A new k runs this many steps in a row, so that one is recorded before another k is tried.
_FIRST_TRIALS = 2
# The fraction of the time that may be lost in timing each of the other choices again.
_RETRY_FRACTION = 0.005
# After a compilation, steps must run this many times as long as it took before another is risked.
_PATIENCE = 4


def block_choices(most: int) -> tuple[int, ...]:
    """The values that "auto" tries for a block drafter."""
    return (0, *(k for k in _BLOCK_CHOICES if k < most), most)


def usual(choices: Sequence[int]) -> int:
    """The k that is tried first."""
    return choices[len(choices) // 2]


@dataclass
class _Cost:
    """What is known about the time of a step, for one batch size and one k."""

    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    trials: int = 0
    age: int = 0  # The steps of this batch size since this k was last chosen.


class Chooser:
    """Keeps step times for each padded batch size, and acceptance for the engine as a whole.

    A step's time is estimated as the least of its last few timings. An estimate that is too low
    gets its k chosen, and so is corrected. One that is too high is measured again now and then.
    """

    def __init__(self, choices: Sequence[int] = CHOICES) -> None:
        self._usual = usual(choices)
        in_order_of_trial = [self._usual, *choices]
        self._costs: dict[int, dict[int, _Cost]] = defaultdict(
            lambda: {k: _Cost() for k in in_order_of_trial}
        )
        # By batch size, the seconds of steps that must still run before a new k may be compiled.
        self._compile_debts: dict[int, float] = defaultdict(float)
        # By draft position: row 0 counts the drafts that were reached, and row 1 those accepted.
        self._slow_counts = np.zeros((2, max(choices)))
        self._fast_counts = np.zeros((2, max(choices)))

    def choose(self, size: int, allowed: Collection[int] | None = None) -> int:
        """Return the k for the next step, whose batch is padded to `size`.

        It is one of those that are `allowed`, which always include the usual one.
        """
        costs = self._costs[size]
        k = self._next_k(size, allowed or costs)
        for other, cost in costs.items():
            cost.age = 0 if other == k else cost.age + 1
        costs[k].trials += 1
        return k

    def record(
        self, size: int, k: int, accepted: Sequence[int], seconds: float, stall: float
    ) -> None:
        """Record a step that took `seconds` on the device, after `stall` seconds on the host.

        The stall includes any compilation. `accepted` has each sequence's count of accepted drafts.
        """
        cost = self._costs[size][k]
        new_debt = 0 if cost.seconds else _PATIENCE * stall
        self._compile_debts[size] = max(self._compile_debts[size] - seconds, new_debt)
        cost.seconds.append(seconds)
        self._count_acceptance(k, accepted)

    def record_compilation(self, size: int, seconds: float) -> None:
        """Record that a program of this size was compiled ahead, and so stalled no step."""
        self._compile_debts[size] = _PATIENCE * seconds

    def _count_acceptance(self, k: int, accepted: Sequence[int]) -> None:
        counts = np.array(accepted)[:, None]
        positions = np.arange(self._slow_counts.shape[1])
        was_reached = (counts >= positions) & (positions < k)
        was_accepted = counts > positions
        new_counts = np.array([was_reached, was_accepted]).sum(1)
        # A larger batch brings more evidence, so the old counts decay faster.
        steps = max(len(accepted) / 2, 1) if k else 0.8
        self._slow_counts = _SLOW_DECAY**steps * self._slow_counts + new_counts
        self._fast_counts = _FAST_DECAY**steps * self._fast_counts + new_counts

        rates = (self._slow_counts[1] + 0.5) / (self._slow_counts[0] + 1)
        lately_reached, lately_accepted = self._fast_counts
        excess = (lately_accepted - rates * lately_reached).sum()
        if k and excess**2 > _SURPRISE**2 * lately_reached @ (rates * (1 - rates)):
            self._slow_counts = self._fast_counts

    def _next_k(self, size: int, allowed: Collection[int]) -> int:
        costs = {k: cost for k, cost in self._costs[size].items() if k in allowed}
        for k, cost in costs.items():
            # A step may be dropped, so a k can have had its trials and still have no timing.
            needs_timing = cost.trials < _FIRST_TRIALS or not cost.seconds
            may_run = cost.trials > 0 or not self._compile_debts[size]
            if needs_timing and may_run:
                return k

        seconds_per_token = {
            k: max(min(cost.seconds), 1e-9) / self._expected_tokens(k)
            for k, cost in costs.items()
            if cost.seconds
        }
        best = min(seconds_per_token, key=seconds_per_token.__getitem__, default=self._usual)
        for k, pace in seconds_per_token.items():
            best_pace = seconds_per_token[best]
            seconds_lost = (pace - best_pace) * self._expected_tokens(k)
            steps_lost = seconds_lost / (best_pace * self._expected_tokens(best))
            if k != best and costs[k].age * _RETRY_FRACTION >= np.clip(steps_lost, 0.2, 5):
                return k
        return best

    def _expected_tokens(self, k: int) -> float:
        """The tokens that a step should emit. A position's prior is the rate of the one before."""
        tokens = 1.0
        all_accepted = 1.0
        rate = _PRIOR_RATE
        for reached, accepted in self._slow_counts.T[:k]:
            rate = (accepted + _PRIOR_WEIGHT * rate) / (reached + _PRIOR_WEIGHT)
            all_accepted *= rate
            tokens += all_accepted
        return tokens
