"""The tests of an output's tokens and log-probabilities: one of margins, and two of likelihood."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from mtp_jax.oracle.evidence import TILTS
from mtp_jax.oracle.scored_output import ScoredOutput
from mtp_jax.oracle.tolerance import Tolerance

FALSE_ALARM_RATE = 1e-4
"""The chance that the likelihood tests flag anything in a whole file of correct outputs.

The test of pooled margins has the same chance again.
"""

# A cluster is this many tokens over the soft tolerance, within this span, and this far apart.
_CLUSTER_SIZE = 5
_CLUSTER_SPAN = 64
_CLUSTER_SPACING = 4
_LOOKBACK = 16  # How far before the proof of a fault to look for its first sign.
_Z_SCORE = 4.3  # A standard normal variable exceeds this once in 100,000 times.


@dataclass(frozen=True)
class Finding:
    """Evidence of corruption, which is of one of these kinds.

    token:    The sampler would not have allowed a token.
    logprob:  A reported log-probability is wrong.
    flat:     The tokens are allowed, but are less likely than sampled ones would be.
    sharp:    They are more likely than sampled ones would be.
    margins:  The margins of all outputs together are larger than rounding explains.
    stop:     The output continues past an end token or a stop string.
    limit:    The output continues past max_tokens.
    grammar:  The output breaks its request's constraint.
    """

    kind: str
    position: int | None  # The index of the first bad token, or None for a pooled test.
    reason: str

    @property
    def is_overrun(self) -> bool:
        return self.kind in ("stop", "limit", "grammar")


def find_excess_margin(scored: ScoredOutput, tolerance: Tolerance) -> Finding | None:
    """Look for one token over the hard tolerance, or for a cluster over the soft tolerance."""
    suspects = np.flatnonzero(scored.margin > tolerance.soft)
    proofs = np.flatnonzero(scored.margin > tolerance.hard).tolist()
    proofs += _cluster_starts(suspects[scored.ends_new_ngram[suspects]])
    if not proofs:
        return None
    position = int(suspects[suspects > min(proofs) - _LOOKBACK][0])

    token_margin = scored.evidence.token_margin[position]
    if token_margin > tolerance.soft[position]:
        kind = "token"
        allowed = "the top token's" if scored.output.greedy else "what the sampler would keep"
        fault = f"Its logit is {token_margin:.3g} below {allowed}"
    else:
        kind = "logprob"
        fit = scored.logprob_fit
        reported = (scored.output.logprobs or [])[position]
        fault = (
            f"Its {fit.convention} log-probability is {reported:.4g} and should be "
            f"{fit.expected[position]:.4g}, which is {fit.margin[position]:.3g} off in logits"
        )
    reason = (
        f"{fault}, and rounding explains at most {tolerance.soft[position]:.3g}. "
        f"Rounding cannot explain {len(suspects)} of the {len(scored.margin)} tokens."
    )
    return Finding(kind, position, reason)


def find_unlikely_window(
    scored: ScoredOutput, tolerance: Tolerance, num_outputs: int
) -> Finding | None:
    """Look for a stretch of a sampled output that fits a tilted distribution better than ours.

    Every window is tested, so that a late fault is not diluted by the correct tokens before it. By
    Ville's inequality, a correct engine's running product of likelihood ratios ever reaches x with
    a probability of at most 1 / x. The threshold allows for every start, tilt and output tested.
    """
    if scored.output.greedy:
        return None
    log_ratios = _log_ratios(scored, tolerance)
    totals = np.cumsum(np.pad(log_ratios, ((1, 0), (0, 0))), axis=0)
    best_windows = totals - np.minimum.accumulate(totals)
    if best_windows.max() > _threshold(num_outputs * len(scored.margin)):
        end, tilt = np.unravel_index(best_windows.argmax(), best_windows.shape)
        start = int(totals[:end, tilt].argmin())
        subject = f"Tokens {start} to {end - 1}"
        return _likelihood_finding(start, subject, TILTS[tilt], float(best_windows.max()))
    return None


def find_pooled_bias(
    outputs: Sequence[ScoredOutput], tolerances: Sequence[Tolerance]
) -> Finding | None:
    """Look for a bias that is too slight to show in any one output.

    Outputs that share a seed are lucky or unlucky at the same positions, so they are not
    independent. The bias must therefore also stand out from the variation between positions.
    """
    longest = max((len(scored.margin) for scored in outputs), default=0)
    totals = np.zeros(len(TILTS))
    excess_by_position = np.zeros((longest, len(TILTS)))
    for scored, tolerance in zip(outputs, tolerances, strict=True):
        if not scored.output.greedy and not scored.output.retokenised:
            log_ratios = _log_ratios(scored, tolerance)
            totals += log_ratios.sum(0)
            excess_by_position[: len(log_ratios)] += np.expm1(log_ratios)
    stands_out = excess_by_position.sum(0) > _Z_SCORE * np.linalg.norm(excess_by_position, axis=0)
    totals *= stands_out
    if totals.max() <= _threshold(1):
        return None
    subject = "Taken together, the sampled tokens"
    return _likelihood_finding(None, subject, TILTS[totals.argmax()], float(totals.max()))


def _cluster_starts(suspects: Int[np.ndarray, " suspects"]) -> list[int]:
    """Return where each cluster starts. Neighbours count once, since one error can move several."""
    spaced: list[int] = []
    for position in suspects.tolist():
        if not spaced or position >= spaced[-1] + _CLUSTER_SPACING:
            spaced.append(position)
    spans = zip(spaced, spaced[_CLUSTER_SIZE - 1 :], strict=False)
    return [first for first, last in spans if last - first < _CLUSTER_SPAN]


def _log_ratios(scored: ScoredOutput, tolerance: Tolerance) -> Float[np.ndarray, "T tilts"]:
    return np.asarray(scored.evidence.log_ratios, float) - tolerance.drift


def _threshold(num_tests: int) -> float:
    """The window test and the pooled test each get half of the false-alarm rate."""
    return math.log(2 * num_tests * len(TILTS) / FALSE_ALARM_RATE)


def _likelihood_finding(
    position: int | None, subject: str, tilt: float, log_ratio: float
) -> Finding:
    kind = "flat" if tilt > 0 else "sharp"
    direction = "less" if tilt > 0 else "more"
    reason = (
        f"{subject} are {direction} likely than correctly sampled tokens would be, "
        f"with a likelihood ratio of 10^{log_ratio / math.log(10):.0f}."
    )
    return Finding(kind, position, reason)
