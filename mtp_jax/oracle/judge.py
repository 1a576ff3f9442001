"""From evidence to a verdict on each output, and on all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtp_jax.oracle import misconfiguration
from mtp_jax.oracle.case import Case
from mtp_jax.oracle.endings import overruns
from mtp_jax.oracle.findings import Finding, stray, unlikely, unlikely_together
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.tolerance import LEAST, Tolerance, tolerances
from mtp_jax.text.frontend import Frontend

VERDICTS = "corrupted", "inconclusive", "noise", "exact"  # The worst first.
_FEWEST_SAMPLED = 16
_RETOKENISED = 12, 32  # So many wrong tokens within so many are more than a tokenizer would make.


@dataclass(frozen=True)
class Ruling:
    output: Output
    verdict: str  # One of VERDICTS.
    reason: str
    finding: Finding | None = None
    case: Case | None = None  # None for an output with no tokens.
    tolerance: Tolerance | None = None


@dataclass(frozen=True)
class Judgement:
    rulings: list[Ruling]
    pooled: Finding | None
    doubt: str | None

    @property
    def verdict(self) -> str:
        """Outputs that say too little count against the rest by their length."""
        seen = {x.verdict for x in self.rulings}
        if "corrupted" in seen or (self.pooled and not self.doubt):
            return "corrupted"
        lead = sum(
            len(x.output.tokens) * (-1) ** (x.verdict == "inconclusive") for x in self.rulings
        )
        if self.doubt or lead <= 0:
            return "inconclusive"
        return "exact" if seen == {"exact"} else "noise"


def judge(
    outputs: Sequence[Output],
    cases: Sequence[Case],
    baseline: Sequence[Case],
    frontend: Frontend,
    mixture: bool,
) -> Judgement:
    """There is a case for each output that has a token."""
    allowed = tolerances(cases, baseline, mixture) if cases else []
    ruled = [_rule(*pair, frontend, len(cases)) for pair in zip(cases, allowed, strict=True)]
    failed = [x for x in ruled if x.finding and x.finding.kind not in ("stop", "limit")]
    pooled = unlikely_together(cases, allowed)
    by_case = {
        x.case: (x.finding, x.tolerance) for x in failed if x.case and x.finding and x.tolerance
    }
    doubt = misconfiguration.wrong_settings(
        {case: finding for case, (finding, _) in by_case.items()}, len(cases), pooled, cases
    ) or misconfiguration.wrong_model(
        {case: limits for case, (_, limits) in by_case.items()}, len(cases)
    )

    rulings = {x.output: x for x in ruled}
    for x in failed if doubt else ():
        rulings[x.output] = replace(x, verdict="inconclusive", reason=doubt or "", finding=None)
    ordered = [rulings.get(x) or Ruling(x, "inconclusive", "it has no tokens") for x in outputs]
    return Judgement(ordered, pooled, doubt)


def _rule(case: Case, tolerance: Tolerance, frontend: Frontend, outputs: int) -> Ruling:
    output = case.output

    def ruling(verdict: str, reason: str, finding: Finding | None = None) -> Ruling:
        return Ruling(output, verdict, reason, finding, case, tolerance)

    # A window starts about where a fault does, so a stray token is the better witness.
    found = [*stray(case, tolerance)] or [*unlikely(case, tolerance, outputs)]
    if found and output.retokenised and not _densely_wrong(case, tolerance):
        return ruling("inconclusive", f"{found[0].reason}; but re-tokenising can cause that")
    if found := [*found, *overruns(output, frontend)]:
        first = min(found, key=lambda finding: finding.at or 0)
        return ruling("corrupted", first.reason, first)

    largest = case.margin.max()
    count = len(output.tokens)
    scored = output.logprobs is not None and not np.isnan(output.logprobs).all()
    if output.greedy and not case.evidence.margin.any() and largest <= LEAST:
        return ruling(
            "exact", "every token is the likeliest" + ", with its log-probability" * scored
        )
    if scored and largest <= LEAST and not case.evidence.margin.any():
        return ruling(
            "exact", "every token is one that the sampler keeps, with its log-probability"
        )
    if np.median(tolerance.usual / case.evidence.depth) > 1:
        return ruling("inconclusive", "the noise is so large that a random token would pass")
    if not output.greedy and not scored and count < _FEWEST_SAMPLED:
        return ruling(
            "inconclusive", f"{count} sampled tokens with no log-probabilities say little"
        )
    if not largest:
        return ruling("noise", "the tokens are as likely as the sampler's would be")
    return ruling("noise", f"rounding explains every margin, of which the largest is {largest:.3g}")


def _densely_wrong(case: Case, tolerance: Tolerance) -> bool:
    wrong = case.margin > tolerance.usual
    count, within = _RETOKENISED
    return bool(np.convolve(wrong, np.ones(within)).max() >= count)
