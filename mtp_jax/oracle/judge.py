"""Turns the evidence into a verdict on each output, and a verdict on all of them together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mtp_jax.oracle.cause import Cause
from mtp_jax.oracle.endings import doubtful_ending, find_overruns
from mtp_jax.oracle.findings import (
    Finding,
    find_excess_margin,
    find_pooled_bias,
    find_unlikely_window,
)
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.pooled_margins import excess_of, starts_wrong
from mtp_jax.oracle.scored_output import MIN_TOLERANCE, ScoredOutput
from mtp_jax.oracle.tolerance import Tolerance, tolerances
from mtp_jax.text.frontend import Frontend

VERDICTS = "corrupted", "inconclusive", "noise", "exact"  # From the worst to the best.
_MIN_SAMPLED_TOKENS = 16
# Re-tokenising text would not put this many wrong tokens into a span of this length.
_DENSE_COUNT = 12
_DENSE_SPAN = 32
_DOUBT = 0.7  # A log-likelihood ratio. To doubt our own prompt takes far less than to convict.


class Failure(NamedTuple):
    scored: ScoredOutput
    tolerance: Tolerance
    finding: Finding


@dataclass(frozen=True)
class OutputVerdict:
    output: Output
    verdict: str  # One of VERDICTS.
    reason: str
    finding: Finding | None = None  # Only a corrupted output has one.
    # These two are None for an output that was not scored.
    scored: ScoredOutput | None = None
    tolerance: Tolerance | None = None


@dataclass(frozen=True)
class Judgement:
    """The verdicts on a set of outputs."""

    results: list[OutputVerdict]
    pooled: Finding | None  # The finding of a test over all outputs together.
    # Whether the outputs whose prompts we had to make ourselves fit worse than they should.
    doubts_prompts: bool = False
    misconfiguration: str | None = None  # Why the oracle's own model or parameters look wrong.
    diagnosis: Sequence[Cause] = ()

    @property
    def scored(self) -> list[ScoredOutput]:
        return [result.scored for result in self.results if result.scored]

    @property
    def failed(self) -> list[Failure]:
        """The outputs that do not fit the model. No other model would excuse an overrun."""
        return [
            Failure(one.scored, one.tolerance, one.finding)
            for one in self.results
            if one.scored and one.tolerance and one.finding and not one.finding.is_overrun
        ]

    @property
    def has_misfit(self) -> bool:
        return bool(self.failed or self.pooled or self.doubts_prompts)

    def excused(self, misconfiguration: str | None) -> "Judgement":
        """If there is a misconfiguration, call every output that does not fit inconclusive."""
        if misconfiguration is None:
            return self
        failed = {failure.scored for failure in self.failed}
        results = [
            replace(one, verdict="inconclusive", reason=misconfiguration, finding=None)
            if one.scored in failed or (self.doubts_prompts and _rests_on_our_prompt(one))
            else one
            for one in self.results
        ]
        return replace(self, results=results, misconfiguration=misconfiguration)

    def beside(self, lenient: "Judgement", excuse: str) -> "Judgement":
        """Convict only what a more lenient judgement convicts too. `excuse` explains the rest."""
        results = []
        for own, other in zip(self.results, lenient.results, strict=True):
            if own.verdict != "corrupted":
                results.append(own)
            elif other.verdict == "corrupted":
                results.append(other)  # It places the fault, where `own` may point at the noise.
            else:
                results.append(replace(own, verdict="inconclusive", reason=excuse, finding=None))
        pooled = self.pooled if lenient.pooled else None
        if pooled or any(result.verdict == "corrupted" for result in results):
            return replace(self, results=results, pooled=pooled)
        return replace(self, results=results, misconfiguration=excuse)

    @property
    def verdict(self) -> str:
        """The overall verdict. It is "inconclusive" if half the tokens are in such outputs."""
        verdicts = {result.verdict for result in self.results}
        if "corrupted" in verdicts or (self.pooled and not self.misconfiguration):
            return "corrupted"
        num_tokens = sum(len(result.output.tokens) for result in self.results)
        num_inconclusive = sum(
            len(result.output.tokens) for result in self.results if result.verdict == "inconclusive"
        )
        if self.misconfiguration or 2 * num_inconclusive >= num_tokens:
            return "inconclusive"
        return "exact" if verdicts == {"exact"} else "noise"


def judge(
    outputs: Sequence[Output],
    scored_outputs: Sequence[ScoredOutput],
    baseline: Sequence[ScoredOutput],
    frontend: Frontend,
    is_moe: bool,
) -> Judgement:
    """Judge `outputs`. `scored_outputs` has an entry for each of them that can be scored."""
    limits = tolerances(scored_outputs, baseline, is_moe)
    results = {
        output: OutputVerdict(output, "inconclusive", output.unknown or "The output has no tokens.")
        for output in outputs
    }
    for scored, tolerance in zip(scored_outputs, limits, strict=True):
        verdict, reason, finding = _judge_one(scored, tolerance, frontend, len(scored_outputs))
        output = scored.output
        results[output] = OutputVerdict(output, verdict, reason, finding, scored, tolerance)

    pooled = find_pooled_bias(scored_outputs, limits) or excess_of(scored_outputs, baseline).finding
    unconfirmed = [scored for scored in scored_outputs if not scored.output.prompt_confirmed]
    doubts = excess_of(unconfirmed, baseline).log_ratio > _DOUBT and starts_wrong(unconfirmed)
    return Judgement([results[output] for output in outputs], pooled, doubts)


def _rests_on_our_prompt(result: OutputVerdict) -> bool:
    return result.verdict == "noise" and not result.output.prompt_confirmed


def _judge_one(
    scored: ScoredOutput, tolerance: Tolerance, frontend: Frontend, num_outputs: int
) -> tuple[str, str, Finding | None]:
    """Return the verdict on one output, the reason for it, and the earliest finding if any."""
    # A window starts only roughly where a fault does, so an excess margin locates it better.
    finding = find_excess_margin(scored, tolerance)
    finding = finding or find_unlikely_window(scored, tolerance, num_outputs)
    if finding and scored.output.retokenised and not _is_densely_wrong(scored, tolerance):
        reason = (
            f"The output looks wrong at token {finding.position}, but re-tokenising its text "
            f"could have caused that. {finding.reason}"
        )
        return "inconclusive", reason, None

    findings = [finding] if finding else []
    findings += find_overruns(scored.output, frontend)
    if findings:
        findings.sort(key=lambda finding: finding.kind != "grammar")  # It says more about a tie.
        first = min(findings, key=lambda finding: finding.position or 0)
        return "corrupted", first.reason, first
    if doubt := doubtful_ending(scored.output, frontend):
        return "inconclusive", doubt, None
    verdict, reason = _verdict_without_findings(scored, tolerance)
    judged = int(scored.evidence.is_judged.sum())
    count = len(scored.margin)
    if judged < count:
        caveat = (
            f"Engines differ on whitespace and on other details of a constraint, so the choice of "
            f"{count - judged} of the {count} tokens was not judged."
        )
        if not scored.has_logprobs and judged < min(count / 2, _MIN_SAMPLED_TOKENS):
            return "inconclusive", f"{caveat} Ask the engine for log-probabilities.", None
        reason += f" {caveat}"
    return verdict, reason, None


def _verdict_without_findings(scored: ScoredOutput, tolerance: Tolerance) -> tuple[str, str]:
    output = scored.output
    largest = scored.margin.max()
    has_logprobs = scored.has_logprobs
    matches = largest <= MIN_TOLERANCE and not scored.evidence.token_margin.any()
    if matches and output.greedy and has_logprobs:
        return "exact", "Every token is the model's top choice, with the right log-probability."
    if matches and output.greedy:
        return "exact", "Every token is the model's top choice."
    if matches and has_logprobs:
        return "exact", "Every token is one that the sampler keeps, with the right log-probability."

    if np.median(tolerance.soft / scored.evidence.random_margin) > 1:
        return "inconclusive", "The rounding error is so large that a random token would pass."
    if not output.greedy and not has_logprobs and len(output.tokens) < _MIN_SAMPLED_TOKENS:
        return "inconclusive", (
            f"Judging a sampled output takes log-probabilities or {_MIN_SAMPLED_TOKENS} tokens, "
            f"and this one has {len(output.tokens)}."
        )
    if not largest:
        return "noise", "The tokens are as likely as correctly sampled ones would be."
    return "noise", f"Rounding explains every difference. The largest is {largest:.3g} in logits."


def _is_densely_wrong(scored: ScoredOutput, tolerance: Tolerance) -> bool:
    wrong = scored.margin > tolerance.soft
    return bool(np.convolve(wrong, np.ones(_DENSE_SPAN)).max() >= _DENSE_COUNT)
