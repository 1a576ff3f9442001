"""Choosing the number of drafts for each step, by what steps have cost and drafts have gained."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, Literal

import numpy as np

Drafts = int | Literal["auto"]
AUTO: Final = "auto"
CHOICES = (0, 2, 4)
"""Few, since each is a program to compile for every batch size."""
USUAL = 2

_FADE = 0.96  # Of the evidence on acceptance, at each step; faster the more comes in.
_QUICK_FADE = 0.8  # Of a second count, which replaces the evidence when it contradicts it:
_SURPRISE = 1.6  # by this many standard errors.
_HOPE = 0.9
_HOPE_WEIGHT = 0.3  # What is left as the evidence fades, and so has drafts tried again.
_FIRST_TRIALS = 2  # In a row, so the first has been recorded before another k is tried.
_RETRY_SHARE = 0.005  # Of the time, that may be lost in timing each other choice again.
_PATIENCE = 4  # Times as long as the last compilation took, before another is risked.


def choices(drafts: Drafts) -> tuple[int, ...]:
    return CHOICES if drafts == AUTO else (int(drafts),)


@dataclass
class _Cost:
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    trials: int = 0
    age: int = 0  # Steps of this size since it was last chosen.


class Chooser:
    """Costs are kept for each padded batch size, and acceptance for the engine as a whole.

    A cost is the least of its last few timings. One that is too low gets its k chosen, and is so
    corrected; one that is too high is timed again now and then.
    """

    def __init__(self) -> None:
        self._costs: dict[int, dict[int, _Cost]] = defaultdict(
            lambda: {k: _Cost() for k in sorted(CHOICES, key=lambda k: k != USUAL)}
        )
        self._debts: dict[int, float] = defaultdict(float)
        # Each counts, by position, the drafts that were reached and those that were accepted.
        self._evidence, self._latest = np.zeros((2, 2, max(CHOICES)))

    def choose(self, size: int) -> int:
        costs = self._costs[size]
        k = self._next(size)
        for other, cost in costs.items():
            cost.age = 0 if other == k else cost.age + 1
        costs[k].trials += 1
        return k

    def record(
        self, size: int, k: int, accepted: Sequence[int], seconds: float, stall: float
    ) -> None:
        """A step took `seconds` on the device, after `stall` on the host, compilation included."""
        cost = self._costs[size][k]
        self._debts[size] = max(
            self._debts[size] - seconds, 0 if cost.seconds else _PATIENCE * stall
        )
        cost.seconds.append(seconds)
        self._learn(k, accepted)

    def _learn(self, k: int, accepted: Sequence[int]) -> None:
        counts = np.array(accepted)[:, None]
        positions = np.arange(max(CHOICES))
        news = np.array([(counts >= positions) & (positions < k), counts > positions]).sum(1)
        steps = max(len(accepted) / 2, 1) if k else 0.8
        self._evidence = _FADE**steps * self._evidence + news
        self._latest = _QUICK_FADE**steps * self._latest + news
        rates = (self._evidence[1] + 0.5) / (self._evidence[0] + 1)
        reached = self._latest[0]
        excess = self._latest[1] - rates * self._latest[0]
        if k and excess.sum() ** 2 > _SURPRISE**2 * reached @ (rates * (1 - rates)):
            self._evidence = self._latest

    def _next(self, size: int) -> int:
        costs = self._costs[size]
        timed = {k: min(cost.seconds) for k, cost in costs.items() if cost.seconds}
        for k, cost in costs.items():
            untimed = cost.trials < _FIRST_TRIALS or not cost.seconds  # A step may be dropped.
            if untimed and (cost.trials or not self._debts[size]):
                return k
        paces = {k: max(seconds, 1e-9) / self._tokens(k) for k, seconds in timed.items()}
        best = min(paces, key=paces.__getitem__, default=USUAL)
        for k, pace in paces.items():
            lost = (pace - paces[best]) * self._tokens(k) / (paces[best] * self._tokens(best))
            if k != best and costs[k].age * _RETRY_SHARE >= np.clip(lost, 0.2, 5):
                return k
        return best

    def _tokens(self, k: int) -> float:
        """Expected of a step. With little evidence, a position is like the one before."""
        tokens = 1.0
        chain = 1.0
        rate = _HOPE
        for reached, accepted in self._evidence.T[:k]:
            rate = (accepted + _HOPE_WEIGHT * rate) / (reached + _HOPE_WEIGHT)
            chain *= rate
            tokens += chain
        return tokens
