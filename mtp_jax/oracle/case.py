"""An output with its evidence, and how far each of its tokens strays from float32."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

from mtp_jax.oracle.evidence import Evidence
from mtp_jax.oracle.output import Output

_PHRASE = 4
_LEAST_LOGPROB = -1000.0  # vLLM reports minus infinity as -9999.
_LOGPROB_ERROR = 2e-5  # Of float32's log-softmax, which a log-probability near 0 cannot beat.


@dataclass(frozen=True, eq=False)
class Case:
    output: Output
    evidence: Evidence
    rounding: float  # The relative error that a reported log-probability may have.

    @cached_property
    def logprob_fit(self) -> tuple[str | None, Float[np.ndarray, " T"], Float[np.ndarray, " T"]]:
        """The convention that fits the engine's log-probabilities best, ours, and the margins."""
        evidence = self.evidence
        output = self.output
        if output.logprobs is None:
            return None, evidence.raw, np.zeros(len(output.tokens))
        heat = 1 if output.greedy else output.params.temperature
        ranges = {
            "raw": (evidence.raw, evidence.raw, 1),
            "temperature-scaled": (evidence.scaled, evidence.scaled, heat),
            "processed": (*evidence.processed.T, heat),
        }
        margins = {name: self._margins(low, high) * x for name, (low, high, x) in ranges.items()}
        # The last is the laxest, so it must fit much better to be believed.
        misfits = {name: np.sqrt(np.minimum(x, 1)).sum() for name, x in margins.items()}
        misfits["processed"] = 4 * misfits["processed"] + 0.1
        best = min(misfits, key=misfits.__getitem__)
        return best, ranges[best][0], margins[best]

    @property
    def logprob_margin(self) -> Float[np.ndarray, " T"]:
        """How far the logits must move to give each log-probability that was reported."""
        return self.logprob_fit[2]

    @cached_property
    def margin(self) -> Float[np.ndarray, " T"]:
        return np.maximum(self.evidence.margin, self.logprob_margin)

    @cached_property
    def novel(self) -> Bool[np.ndarray, " T"]:
        """Whether a token ends a phrase for the first time. A loop repeats its rounding too."""
        tokens = self.output.tokens
        first = {}  # type: ignore[var-annotated]
        phrases = (tuple(tokens[max(at + 1 - _PHRASE, 0) : at + 1]) for at in range(len(tokens)))
        return np.array([first.setdefault(x, at) == at for at, x in enumerate(phrases)])

    def _margins(
        self, low: Float[np.ndarray, " T"], high: Float[np.ndarray, " T"]
    ) -> Float[np.ndarray, " T"]:
        """In log-odds, which move as logits do also where a token is nearly certain."""
        theirs = np.array(self.output.logprobs, float)
        given = ~np.isnan(theirs)
        theirs = np.clip(np.nan_to_num(theirs), _LEAST_LOGPROB, 1)
        play = _LOGPROB_ERROR + self.rounding * np.abs(theirs)
        over = _log_odds(theirs - play) - _log_odds(high)
        under = _log_odds(low) - _log_odds(theirs + play)
        impossible = np.where(theirs > play, -_LEAST_LOGPROB, 0)
        return np.maximum(np.maximum(over, under), impossible) * given


def _log_odds(logprob: Float[np.ndarray, " T"]) -> Float[np.ndarray, " T"]:
    logprob = np.clip(logprob.astype(float), _LEAST_LOGPROB, -1e-9)
    return logprob - np.log(-np.expm1(logprob))
