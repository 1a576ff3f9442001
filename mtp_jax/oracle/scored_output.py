"""An output together with our evidence about it, and the margin of each of its tokens."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from mtp_jax.oracle.evidence import Evidence
from mtp_jax.oracle.output import Output

MIN_TOLERANCE = 2e-3  # A smaller margin is ignored at every precision.
_NGRAM = 4
_MIN_LOGPROB = -1000.0  # vLLM reports minus infinity as -9999.
_IMPOSSIBLE_MARGIN = 1000.0  # The margin of a log-probability above 0.
_LOG_SOFTMAX_ERROR = 2e-5  # The absolute error of a log-probability in float32, even near 0.


@dataclass(frozen=True)
class LogprobFit:
    """How well the engine's log-probabilities agree with ours under one convention."""

    convention: str  # "raw", "temperature-scaled", "masked" or "processed".
    expected: Float[np.ndarray, " T"]  # Our log-probabilities under that convention.
    margin: Float[np.ndarray, " T"]  # How far the logits must move to give the engine's.

    @property
    def is_a_range(self) -> bool:
        """Whether the convention allows a range of values, and `expected` is only the lowest."""
        return self.convention in ("masked", "processed")

    @property
    def misfit(self) -> float:
        """The total disagreement, in which no single token counts for more than 1."""
        total = np.sqrt(np.minimum(self.margin, 1)).sum()
        return 4 * total + 0.1 if self.is_a_range else total  # It must fit much better to count.


@dataclass(frozen=True, eq=False)
class ScoredOutput:
    output: Output
    evidence: Evidence
    logprob_rtol: float  # The relative error of a log-probability stored in the engine's dtype.

    @cached_property
    def logprob_fit(self) -> LogprobFit:
        """The best fit among the conventions, since engines do not say which one they use."""
        evidence = self.evidence
        output = self.output
        raw = np.asarray(evidence.raw_logprob)
        if output.logprobs is None:
            return LogprobFit("raw", raw, np.zeros(len(output.tokens)))
        temperature = 1 if output.greedy else output.params.temperature
        scaled = np.asarray(evidence.scaled_logprob)
        low, high = np.asarray(evidence.processed_logprob_bounds).T
        highest_raw = raw + np.asarray(evidence.summing_gain)
        fits = [
            LogprobFit("raw", raw, self._distance(raw, highest_raw)),
            LogprobFit("temperature-scaled", scaled, self._distance(scaled, scaled) * temperature),
            LogprobFit("processed", low, self._distance(low, high) * temperature),
        ]
        if output.constraint:  # vLLM and SGLang mask the logits before they report them.
            raw_gain, scaled_gain = np.asarray(evidence.masking_gain).T
            fits += [
                LogprobFit("masked", raw, self._distance(raw, highest_raw + raw_gain)),
                LogprobFit(
                    "masked", scaled, self._distance(scaled, scaled + scaled_gain) * temperature
                ),
            ]
        return min(fits, key=lambda fit: fit.misfit)

    @cached_property
    def margin(self) -> Float[np.ndarray, " T"]:
        """For each token, the larger of its own margin and that of its log-probability."""
        return np.maximum(self.evidence.token_margin, self.logprob_fit.margin)

    @cached_property
    def noise(self) -> Float[np.ndarray, " T"]:
        """For each token, the most that simulated rounding moved the logits."""
        return np.maximum(np.asarray(self.evidence.noise).max(1), MIN_TOLERANCE)

    @property
    def has_logprobs(self) -> bool:
        return self.output.logprobs is not None and not np.isnan(self.output.logprobs).all()

    @cached_property
    def ends_new_ngram(self) -> Bool[np.ndarray, " T"]:
        """Whether each token ends an n-gram that has not occurred before.

        An output that loops also repeats its rounding errors, so repeats are no new evidence.
        """
        tokens = self.output.tokens
        seen = set()
        is_new = []
        for end in range(1, len(tokens) + 1):
            ngram = tuple(tokens[max(end - _NGRAM, 0) : end])
            is_new.append(ngram not in seen)
            seen.add(ngram)
        return np.array(is_new)

    def _distance(
        self, low: Float[np.ndarray, " T"], high: Float[np.ndarray, " T"]
    ) -> Float[np.ndarray, " T"]:
        """Return how far each reported log-probability lies outside the range `low` to `high`.

        The distance is in log-odds, which follow the logits even where a token is nearly certain.
        """
        reported = np.array(self.output.logprobs, float)
        is_given = ~np.isnan(reported)
        reported = np.clip(np.nan_to_num(reported), _MIN_LOGPROB, 1)
        slack = _LOG_SOFTMAX_ERROR + self.logprob_rtol * np.abs(reported)
        over = log_odds(reported - slack) - log_odds(high)
        under = log_odds(low) - log_odds(reported + slack)
        impossible = np.where(reported > slack, _IMPOSSIBLE_MARGIN, 0)
        return np.maximum(np.maximum(over, under), impossible) * is_given


def log_odds(logprob: Float[np.ndarray, " T"]) -> Float[np.ndarray, " T"]:
    logprob = np.clip(logprob.astype(float), _MIN_LOGPROB, -1e-9)
    return logprob - np.log(-np.expm1(logprob))
