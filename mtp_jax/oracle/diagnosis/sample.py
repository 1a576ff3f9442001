"""The few stretches of output on which hypotheses are tried, and how well one fits them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Float32

from mtp_jax.engine import scoring
from mtp_jax.engine.custom_programs import PrefillBatch
from mtp_jax.engine.scoring import Scorer
from mtp_jax.oracle.diagnosis.deviation import Misreading, StateFault, faulty_prefill
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.scoring.precision import Precision
from mtp_jax.oracle.scoring.rescore import (
    Group,
    ScoredOutput,
    groups,
    hidden_states,
    output_evidence,
)
from mtp_jax.oracle.scoring.rounding import roundings
from mtp_jax.oracle.scoring.routing import routes_of
from mtp_jax.oracle.verdict.cause import Cause
from mtp_jax.oracle.verdict.findings import Fits

WINDOW = 32
MAX_TOKENS = 2048
"""All the sample's outputs, with their prompts and up to their windows' ends, fit in so many."""

_SHORT_TOKENS = 256  # Length does not count against an output below this.
_LOOKBACK = 12
_LIKELY = 0.6  # The shares of the misfit that a hypothesis must remove.
_POSSIBLE = 0.25
_MIN_WRONG_TOKENS = 6  # A hypothesis could put fewer right by chance.
_MOST_OFF = 0.2


def binomial_tail(happened: Bool[np.ndarray, " N"], chance: float) -> float:
    """The probability of at least so many events, if each has this chance."""
    exactly = np.ones(1)
    for _ in happened:
        exactly = np.convolve(exactly, [1 - chance, chance])
    return float(exactly[happened.sum() :].sum())


@dataclass(frozen=True, eq=False)
class Suspect:
    """An output that does not fit, and the token at which it first shows that."""

    scored: ScoredOutput
    onset: int
    width: int = WINDOW  # Of the window from `onset` on, in which its misfit is measured.

    @staticmethod
    def of(scored: ScoredOutput, proof: int | None) -> "Suspect":
        """`proof` is where a finding places the fault. Slighter signs may come before it."""
        is_off = scored.margin > 1.5 * scored.noise
        if proof is None:
            return Suspect(scored, int(is_off.argmax()))
        onset = proof
        while (earlier := np.flatnonzero(is_off[max(onset - _LOOKBACK, 0) : onset])).size:
            onset = max(onset - _LOOKBACK, 0) + int(earlier[0])
        return Suspect(scored, onset)

    @property
    def window(self) -> slice:
        return slice(self.onset, self.onset + self.width)

    @property
    def output(self) -> Output:
        """The output up to the end of its window."""
        whole = self.scored.output
        end = self.window.stop
        logprobs = whole.logprobs and whole.logprobs[:end]
        return replace(whole, tokens=whole.tokens[:end], logprobs=logprobs)

    @property
    def position(self) -> int:
        """That of the token from which the first wrong one was predicted."""
        return len(self.scored.output.prompt) + self.onset - 1

    @property
    def ratios(self) -> Float[np.ndarray, " T"]:
        """Each margin of the whole output, relative to its noise."""
        return self.scored.margin / self.scored.noise

    @property
    def wrong_tokens(self) -> Bool[np.ndarray, " T"]:
        """Where the sampler would not have allowed the token, whatever its log-probability."""
        return self.scored.token_margin > self.scored.noise

    @property
    def may_have_right_logits(self) -> bool:
        """Whether the log-probabilities in its window, if it has any, are nearly all right."""
        is_off = self.scored.logprob_fit.margin > self.scored.noise
        return bool(is_off[self.window].mean() < _MOST_OFF)

    @property
    def has_right_logits(self) -> bool:
        given = ~np.isnan(np.array(self.scored.output.logprobs or [], float)[self.window])
        return self.may_have_right_logits and bool(given.size and given.mean() > 1 / 2)

    def misfit(self, scored: ScoredOutput | None = None) -> float:
        """How far off its window is, as first scored or in `scored`. Noise adds little to this."""
        margin = (scored or self.scored).margin[self.window]
        return float(np.log1p((margin / self.scored.noise[self.window]) ** 2).sum())


def suspects_of(fits: Fits) -> list[Suspect]:
    """The outputs that failed, or else those that fit worst. The most telling come first."""
    found = [Suspect.of(fit.scored, finding.position) for fit, finding in fits.misfits.items()]
    found = found or [Suspect.of(scored, None) for scored in fits.scored]
    return sorted(found, key=lambda one: -one.misfit() / max(one.output.length, _SHORT_TOKENS))


class Run(NamedTuple):
    output: Output
    fault: StateFault = StateFault()


class Sample:
    """The first of the suspects, up to `most` of them and as far as there is room."""

    def __init__(
        self, scorer: Scorer, precision: Precision, suspects: Sequence[Suspect], most: int = 3
    ) -> None:
        self.scorer = scorer
        self.precision = precision
        self.suspects: list[Suspect] = []
        room = MAX_TOKENS
        for suspect in suspects:
            if len(self.suspects) < most and suspect.output.length <= room:
                self.suspects.append(suspect)
                room -= suspect.output.length

    def rescored(
        self, runs: Sequence[Run], misreading: Misreading | None = None
    ) -> list[ScoredOutput]:
        """Score the runs in order, with their faults. Nothing else may run between them."""
        config = self.scorer.setup.config
        read = misreading or Misreading.of(config, config)
        outputs = [replace(run.output) for run in runs]  # A group needs distinct ones.
        faults = {output: run.fault for output, run in zip(outputs, runs, strict=True)}
        hidden = []
        for group in groups(self.scorer, outputs):
            hidden += hidden_states(self.scorer, group, partial(self._prefill, read, group, faults))
        return [self.scored(output, one) for output, one in zip(outputs, hidden, strict=True)]

    def _prefill(
        self,
        misreading: Misreading,
        group: Group,
        faults: Mapping[Output, StateFault],
        blocks: scoring.Blocks,
        batch: PrefillBatch,
    ) -> Float32[Array, "N L H"]:
        each = [faults[group[sequence]] for sequence, _ in blocks]
        each += [StateFault()] * (len(batch.tokens) - len(each))
        fault = jax.tree.map(lambda *values: np.array(values, np.int32), *each)
        routes = routes_of(self.scorer.setup.config, group, blocks, len(batch.tokens))
        return self.scorer.run(faulty_prefill, batch, misreading, fault, routes)

    def scored(self, output: Output, hidden: Float32[np.ndarray, "T H"]) -> ScoredOutput:
        """The evidence from one run. Its noise means nothing, as no rounding was simulated."""
        rounding = roundings(self.precision)
        runs = np.stack([hidden] * (1 + len(rounding)))
        evidence = output_evidence(self.scorer, output, runs, rounding[0])
        return ScoredOutput(
            output, evidence, self.precision.stored_error, self.scorer.frontend.vocab_size
        )

    def explained(self, rescored: Sequence[ScoredOutput]) -> float:
        """The share of the misfit that is gone, given each suspect as scored under a hypothesis."""
        pairs = zip(self.suspects, rescored, strict=True)
        after = sum(suspect.misfit(scored) for suspect, scored in pairs)
        return 1 - after / max(sum(suspect.misfit() for suspect in self.suspects), 1e-9)

    def cause(self, name: str, explained: float, hypothesis: str, next_step: str) -> list[Cause]:
        """The cause, in a list that is empty unless rescoring under `hypothesis` supports it."""
        if explained < _POSSIBLE:
            return []
        wrong = sum((one.ratios[one.window] > 1).sum() for one in self.suspects)
        is_likely = explained >= _LIKELY and wrong >= _MIN_WRONG_TOKENS
        evidence = f"Rescoring {hypothesis} removes {explained:.0%} of the misfit in a sample."
        found = evidence, next_step, explained, bool(is_likely)
        return [Cause(name, "likely" if is_likely else "possible", *found)]
