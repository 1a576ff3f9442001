"""Turns the evidence into a verdict on each output, and a verdict on all of them together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtp_jax.oracle.endings import find_overruns
from mtp_jax.oracle.findings import (
    Finding,
    find_excess_margin,
    find_pooled_bias,
    find_unlikely_window,
)
from mtp_jax.oracle.misconfiguration import wrong_model, wrong_parameters
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.scored_output import ScoredOutput
from mtp_jax.oracle.tolerance import MIN_TOLERANCE, Tolerance, tolerances
from mtp_jax.text.frontend import Frontend

VERDICTS = "corrupted", "inconclusive", "noise", "exact"  # From the worst to the best.
_MIN_SAMPLED_TOKENS = 16
# Re-tokenising text would not put this many wrong tokens into a span of this length.
_DENSE_COUNT = 12
_DENSE_SPAN = 32


@dataclass(frozen=True)
class OutputVerdict:
    output: Output
    verdict: str  # One of VERDICTS.
    reason: str
    finding: Finding | None = None  # Only a corrupted output has one.
    # These two are None for an output with no tokens.
    scored: ScoredOutput | None = None
    tolerance: Tolerance | None = None


@dataclass(frozen=True)
class Judgement:
    """The verdicts on a set of outputs."""

    results: list[OutputVerdict]
    pooled: Finding | None  # The finding of the test over all sampled tokens together.
    misconfiguration: str | None  # Why the oracle's own model or parameters look wrong.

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
    """Judge `outputs`. `scored_outputs` has an entry for each of them that has any tokens."""
    limits = tolerances(scored_outputs, baseline, is_moe)
    results = {
        output: OutputVerdict(output, "inconclusive", "The output has no tokens.")
        for output in outputs
    }
    failed_findings = {}
    failed_limits = {}
    for scored, tolerance in zip(scored_outputs, limits, strict=True):
        verdict, reason, finding = _judge_one(scored, tolerance, frontend, len(scored_outputs))
        output = scored.output
        results[output] = OutputVerdict(output, verdict, reason, finding, scored, tolerance)
        if finding and not finding.is_overrun:  # No other model would excuse an overrun.
            failed_findings[scored] = finding
            failed_limits[scored] = tolerance

    pooled = find_pooled_bias(scored_outputs, limits)
    misconfiguration = wrong_parameters(failed_findings, scored_outputs, pooled)
    misconfiguration = misconfiguration or wrong_model(failed_limits, len(scored_outputs))
    if misconfiguration:
        for scored in failed_findings:
            result = results[scored.output]
            results[scored.output] = replace(
                result, verdict="inconclusive", reason=misconfiguration, finding=None
            )
    return Judgement([results[output] for output in outputs], pooled, misconfiguration)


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
        first = min(findings, key=lambda finding: finding.position or 0)
        return "corrupted", first.reason, first
    verdict, reason = _verdict_without_findings(scored, tolerance)
    return verdict, reason, None


def _verdict_without_findings(scored: ScoredOutput, tolerance: Tolerance) -> tuple[str, str]:
    output = scored.output
    largest = scored.margin.max()
    has_logprobs = output.logprobs is not None and not np.isnan(output.logprobs).all()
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
