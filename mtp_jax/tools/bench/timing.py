"""The result of one timed trial, and the median of several."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from mtp_jax.utils.progress import progress_bar


@dataclass(frozen=True)
class Timing:
    tokens: int
    seconds: float
    outside_shortlist: float | None = None  # The share of a decode's tokens.

    @property
    def speed(self) -> float:
        """Tokens per second."""
        return self.tokens / self.seconds


Trial = Callable[[], Timing]


def median_timings(trials: Mapping[Hashable, Trial], repeats: int) -> dict[Hashable, Timing]:
    """Run each trial `repeats` times, and return its timing of median speed.

    The trials are interleaved, so that a drift in the machine's speed affects them all alike. One
    extra round runs first to warm the caches, and is not counted.
    """
    timings: dict[Hashable, list[Timing]] = {name: [] for name in trials}
    with progress_bar("Timing", (repeats + 1) * len(trials)) as advance:
        for _ in range(repeats + 1):
            for name, trial in trials.items():
                timings[name].append(trial())
                advance(1)
    medians = {}
    for name, rounds in timings.items():
        by_speed = sorted(rounds[1:], key=lambda timing: timing.speed)
        medians[name] = by_speed[(repeats - 1) // 2]
    return medians
