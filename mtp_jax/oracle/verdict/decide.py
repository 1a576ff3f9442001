"""Decides the verdicts. docs/detection.md has the rules of `decide` as a table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import cached_property

import numpy as np

from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.scoring.rescore import MIN_TOLERANCE, ScoredOutput
from mtp_jax.oracle.verdict.cause import Cause
from mtp_jax.oracle.verdict.findings import (
    Finding,
    Fit,
    Fits,
    PooledFit,
    Tolerance,
    starts_wrong,
)
from mtp_jax.oracle.verdict.wrong_setup import sign_of_wrong_setup
from mtp_jax.text.frontend import Frontend

MIN_SAMPLED_TOKENS = 16  # Fewer tokens, with no log-probabilities, say too little.
MIN_JUDGED_SHARE = 0.5  # Of a constrained output's tokens, if fewer than those are judged.
MAX_INCONCLUSIVE_SHARE = 0.5  # Of a file's tokens.

_SUPPLY = (
    "Give the checkpoint that the engine ran as --model and any --kv-cache-dtype, or pass "
    "--baseline with its outputs when speculation is off. Log-probabilities, and more outputs, "
    "also tell the two apart."
)
_QUANTISED = f"Quantised weights, activations or KV entries could explain the misfit. {_SUPPLY}"


class Verdict(StrEnum):
    """From the worst to the best."""

    CORRUPTED = auto()
    FAULTY = auto()  # Only a sweep gives it, to a server.
    INCONCLUSIVE = auto()
    NOISE = auto()
    EXACT = auto()


class Rule(Enum):
    NOT_MODELLED = auto()
    RETOKENISED = auto()
    OVERRUN = auto()
    WRONG_SETUP = auto()
    MISFIT = auto()
    BEYOND_QUANTISATION = auto()
    REPLAYED_FAULT = auto()
    MAY_BE_QUANTISED = auto()
    DOUBTFUL_ENDING = auto()
    FEW_TOKENS_JUDGED = auto()
    AGREES = auto()
    TOO_NOISY = auto()
    TOO_SHORT = auto()
    WRONG_PROMPT = auto()
    WITHIN_TOLERANCE = auto()


def decide(subject: Output | Fit | PooledFit, file: "Inquiry") -> tuple[Verdict, Rule]:
    """The first rule that applies gives the verdict on an output, or on a pooled finding."""
    if isinstance(subject, Output):
        return Verdict.INCONCLUSIVE, Rule.NOT_MODELLED
    if isinstance(subject, Fit) and subject.may_be_our_tokenising:
        return Verdict.INCONCLUSIVE, Rule.RETOKENISED
    if subject.finding and subject.finding.is_overrun:
        return Verdict.CORRUPTED, Rule.OVERRUN

    if isinstance(subject, PooledFit) or subject.finding:  # It does not fit the model.
        if file.wrong_setup:
            return Verdict.INCONCLUSIVE, Rule.WRONG_SETUP
        if file.rules_out_quantisation:
            return Verdict.CORRUPTED, Rule.MISFIT
        if file.fails_even_if_quantised(subject):
            return Verdict.CORRUPTED, Rule.BEYOND_QUANTISATION
        if file.replayed_faults and not any(map(file.fails_even_if_quantised, file.faulty)):
            return Verdict.CORRUPTED, Rule.REPLAYED_FAULT
        return Verdict.INCONCLUSIVE, Rule.MAY_BE_QUANTISED

    scored, output = subject.scored, subject.scored.output
    count, judged = len(output.tokens), scored.evidence.is_judged.sum()
    if _doubtful_end_tokens(output, file.frontend):
        return Verdict.INCONCLUSIVE, Rule.DOUBTFUL_ENDING
    if not scored.has_logprobs and judged < min(MIN_JUDGED_SHARE * count, MIN_SAMPLED_TOKENS):
        return Verdict.INCONCLUSIVE, Rule.FEW_TOKENS_JUDGED
    can_agree = output.is_determined or scored.has_logprobs
    if can_agree and scored.margin.max() <= MIN_TOLERANCE and not scored.token_margin.any():
        return Verdict.EXACT, Rule.AGREES
    if np.median(subject.tolerance.soft / scored.evidence.random_margin) > 1:
        return Verdict.INCONCLUSIVE, Rule.TOO_NOISY
    if not can_agree and count < MIN_SAMPLED_TOKENS:
        return Verdict.INCONCLUSIVE, Rule.TOO_SHORT
    if file.wrong_setup and file.fits.doubts_prompts and not output.prompt_confirmed:
        return Verdict.INCONCLUSIVE, Rule.WRONG_PROMPT
    return Verdict.NOISE, Rule.WITHIN_TOLERANCE


@dataclass(frozen=True)
class Inquiry:
    """What `decide` may ask about the whole file."""

    fits: Fits
    diagnosis: Sequence[Cause]
    frontend: Frontend
    has_baseline: bool
    has_our_weights: bool  # Whether the engine of the misfits is known to have them.
    test_as_if_quantised: Callable[[], Fits]  # It runs the model again.

    @property
    def faulty(self) -> list[Fit | PooledFit]:
        pooled = [PooledFit(self.fits.pooled)] if self.fits.pooled else []
        return [*(fit for fit in self.fits.each if fit.is_faulty), *pooled]

    @cached_property
    def wrong_setup(self) -> str | None:
        """A sign that we were given the wrong model or settings, unless the engine is to blame."""
        blames_engine = self.faulty and any(cause.is_engines_fault for cause in self.diagnosis)
        if blames_engine or not self.fits.has_misfit:
            return None
        return sign_of_wrong_setup(self.fits, self.diagnosis)

    @property
    def replayed_faults(self) -> list[Cause]:
        return [cause for cause in self.diagnosis if cause.is_replayed_fault]

    @cached_property
    def rules_out_quantisation(self) -> bool:
        faults = self.replayed_faults
        if self.has_baseline or any(cause.moves_every_token for cause in faults):
            return True
        return self.has_our_weights and (bool(faults) or not starts_wrong(self.fits.suspects))

    def fails_even_if_quantised(self, subject: Fit | PooledFit) -> bool:
        if isinstance(subject, PooledFit):
            return self._if_quantised.pooled is not None
        return self.fit_if_quantised[subject].is_faulty

    @cached_property
    def fit_if_quantised(self) -> dict[Fit, Fit]:
        return dict(zip(self.fits.each, self._if_quantised.each, strict=True))

    @cached_property
    def _if_quantised(self) -> Fits:
        return self.test_as_if_quantised()


@dataclass(frozen=True)
class OutputVerdict:
    output: Output
    verdict: Verdict
    reason: str
    finding: Finding | None = None  # Only a corrupted output has one.
    # These two are None for an output that was not scored.
    scored: ScoredOutput | None = None
    tolerance: Tolerance | None = None


@dataclass(frozen=True)
class Judgement:
    """The verdicts on a file and on each of its outputs. Nothing changes them afterwards."""

    verdict: Verdict
    results: list[OutputVerdict]
    pooled: Finding | None
    doubt: str | None  # Why the file's misfit is not held against the engine.
    diagnosis: Sequence[Cause]


def judge(file: Inquiry) -> Judgement:
    """Run `decide` on each output and on any pooled finding, and sum up."""
    fit_of = {fit.scored.output: fit for fit in file.fits.each}
    subjects = [fit_of.get(output, output) for output in file.fits.outputs]
    decisions = [decide(subject, file) for subject in subjects]
    results = [_explained(one, *why, file) for one, why in zip(subjects, decisions, strict=True)]
    pooled = file.fits.pooled
    decisions += [decide(PooledFit(pooled), file)] if pooled else []
    verdicts = {verdict for verdict, _ in decisions}
    may_be_quantised = any(rule is Rule.MAY_BE_QUANTISED for _, rule in decisions)
    doubt, diagnosis = file.wrong_setup, file.diagnosis
    lengths = np.array([len(result.output.tokens) for result in results])
    undecided = lengths @ [result.verdict is Verdict.INCONCLUSIVE for result in results]

    if Verdict.CORRUPTED in verdicts:
        verdict = Verdict.CORRUPTED
        if decisions[-1][1] is Rule.MAY_BE_QUANTISED:  # Then a pooled finding is no evidence.
            pooled = None
    elif may_be_quantised:
        verdict, doubt = Verdict.INCONCLUSIVE, _QUANTISED
        diagnosis = [Cause("weights", "possible", "Their noise would explain the misfit.", _SUPPLY)]
    elif doubt or undecided >= MAX_INCONCLUSIVE_SHARE * lengths.sum():
        verdict = Verdict.INCONCLUSIVE
    else:
        verdict = Verdict.EXACT if verdicts == {Verdict.EXACT} else Verdict.NOISE
    return Judgement(verdict, results, pooled, doubt, diagnosis)


def _doubtful_end_tokens(output: Output, frontend: Frontend) -> frozenset[int]:
    """Tokens within an output at which only some engines would have ended it."""
    ends = frozenset() if output.params.ignore_eos else output.engine.end_tokens(frontend)
    return ends.intersection(output.tokens[:-1])


def _explained(subject: Output | Fit, verdict: Verdict, rule: Rule, file: Inquiry) -> OutputVerdict:
    if isinstance(subject, Output):
        return OutputVerdict(subject, verdict, subject.unknown or "The output has no tokens.")
    # That fit places the fault, where the first one may point at the noise.
    fit = file.fit_if_quantised[subject] if rule is Rule.BEYOND_QUANTISATION else subject
    finding = fit.finding if verdict is Verdict.CORRUPTED else None
    reason = finding.reason if finding else _reason(fit, rule, file)
    return OutputVerdict(fit.scored.output, verdict, reason, finding, fit.scored, fit.tolerance)


def _reason(fit: Fit, rule: Rule, file: Inquiry) -> str:
    """Why an output is not convicted."""
    scored, output = fit.scored, fit.scored.output
    count = len(output.tokens)
    unjudged = count - int(scored.evidence.is_judged.sum())
    caveat = (
        f"Engines differ on whitespace and on other details of a constraint, so the choice of "
        f"{unjudged} of the {count} tokens was not judged."
    )
    match rule:
        case Rule.RETOKENISED if fit.finding:
            return (
                f"The output looks wrong at token {fit.finding.position}, but re-tokenising its "
                f"text could have caused that. {fit.finding.reason}"
            )
        case Rule.WRONG_SETUP | Rule.WRONG_PROMPT | Rule.MAY_BE_QUANTISED:
            return file.wrong_setup or _QUANTISED
        case Rule.DOUBTFUL_ENDING:
            token = min(_doubtful_end_tokens(output, file.frontend))
            return (
                f"The output continues past the token {token}, at which only some engines stop. "
                "Name the engine with --engine."
            )
        case Rule.FEW_TOKENS_JUDGED:
            return f"{caveat} Ask the engine for log-probabilities."
        case Rule.AGREES:
            sampled = "its seed can draw" if output.is_determined else "the sampler keeps"
            choice = "the model's top choice" if output.greedy else f"one that {sampled}"
            scores = ", with the right log-probability" if scored.has_logprobs else ""
            reason = f"Every token is {choice}{scores}."
        case Rule.TOO_NOISY:
            reason = "The rounding error is so large that a random token would pass."
        case Rule.TOO_SHORT:
            reason = (
                f"Judging a sampled output takes log-probabilities or {MIN_SAMPLED_TOKENS} tokens, "
                f"and this one has {count}."
            )
        case _ if largest := scored.margin.max():
            reason = f"Rounding explains every difference. The largest is {largest:.3g} in logits."
        case _:
            reason = "The tokens are as likely as correctly sampled ones would be."
    return f"{reason} {caveat}" if unjudged else reason
