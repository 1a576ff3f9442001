"""The tests of an output's tokens and log-probabilities."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from mtp_jax.oracle.case import Case
from mtp_jax.oracle.evidence import TILTS
from mtp_jax.oracle.tolerance import Tolerance

FALSE_ALARM_RATE = 1e-4
"""Of the likelihood tests, over all the outputs of a file together."""

_SUSPECTS = 5
_WITHIN = 64
_APART = 4
_DEVIATIONS = 4.3  # A normal variable passes it once in 100,000 times.


@dataclass(frozen=True)
class Finding:
    kind: str  # "token", "logprob", "flat", "sharp", "stop" or "limit".
    at: int | None  # The first bad token.
    reason: str


def stray(case: Case, tolerance: Tolerance) -> Iterator[Finding]:
    """One token beyond all doubt, or several suspects that are close but not side by side."""
    suspects = np.flatnonzero(case.margin > tolerance.usual)
    proven = np.flatnonzero(case.margin > tolerance.utmost)[:1].tolist()
    apart: list[int] = []
    for at in suspects[case.novel[suspects]]:
        apart += [at] * bool(not apart or at >= apart[-1] + _APART)
    runs = zip(apart, apart[_SUSPECTS - 1 :], strict=False)
    proven += [first for first, last in runs if last - first < _WITHIN][:1]
    if not proven:
        return
    at = int(suspects[suspects > min(proven) - _WITHIN // 4][0])
    allowed = f"where rounding explains {tolerance.usual[at]:.3g}"
    count = f"{len(suspects)} of {len(case.margin)} tokens are beyond rounding"
    if case.evidence.margin[at] > tolerance.usual[at]:
        rule = "the likeliest" if case.output.greedy else "those that the sampler keeps"
        fault = f"the token is {case.evidence.margin[at]:.3g} in logits below {rule}"
        yield Finding("token", at, f"{fault}, {allowed}; {count}")
    else:
        convention, ours, _ = case.logprob_fit
        theirs = (case.output.logprobs or [])[at]
        fault = f"its {convention} log-probability is {theirs:.4g} and should be {ours[at]:.4g}"
        margin = f"a margin of {case.logprob_margin[at]:.3g}"
        yield Finding("logprob", at, f"{fault}, {margin} {allowed}; {count}")


def unlikely(case: Case, tolerance: Tolerance, outputs: int) -> Iterator[Finding]:
    """Every window of a sampled output is tested, so a late fault is not diluted.

    By Ville's inequality an honest product of likelihood ratios ever reaches x with a chance of at
    most 1 / x. The bar is raised for each start, each rival and each output that is tested.
    """
    if case.output.greedy:
        return
    totals = np.cumsum(np.pad(_odds(case, tolerance), ((1, 0), (0, 0))), axis=0)
    gains = totals - np.minimum.accumulate(totals)
    if gains.max() > _bar(outputs * len(case.margin)):
        end, rival = np.unravel_index(gains.argmax(), gains.shape)
        start = int(totals[:end, rival].argmin())
        yield _unlikely(start, f"tokens {start} to {end - 1}", int(rival), gains.max())


def unlikely_together(cases: Sequence[Case], allowed: Sequence[Tolerance]) -> Finding | None:
    """A bias too slight to show in any one output.

    Outputs that share a seed are lucky at the same positions, so the bias must also stand out from
    how the positions vary.
    """
    totals = np.zeros(len(TILTS))
    excess = np.zeros((max((len(case.margin) for case in cases), default=0), len(TILTS)))
    for case, tolerance in zip(cases, allowed, strict=True):
        if not case.output.greedy and not case.output.retokenised:
            odds = _odds(case, tolerance)
            totals += odds.sum(0)
            excess[: len(odds)] += np.expm1(odds)
    totals *= excess.sum(0) > _DEVIATIONS * np.linalg.norm(excess, axis=0)
    if totals.max() <= _bar(1):
        return None
    return _unlikely(None, "the sampled tokens together", int(totals.argmax()), totals.max())


def _odds(case: Case, tolerance: Tolerance) -> Float[np.ndarray, "T tilts"]:
    return case.evidence.odds.astype(float) - tolerance.drift


def _bar(tests: int) -> float:
    """Half of the false-alarm rate is the windows', and half the pooled test's."""
    return math.log(2 * tests * len(TILTS) / FALSE_ALARM_RATE)


def _unlikely(at: int | None, tokens: str, rival: int, odds: float) -> Finding:
    kind, how = ("flat", "less") if TILTS[rival] > 0 else ("sharp", "more")
    reason = f"{tokens} are {how} likely than the sampler's would be"
    return Finding(kind, at, f"{reason}, at odds of 10^{odds / math.log(10):.0f} to 1")
