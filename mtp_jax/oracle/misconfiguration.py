"""Signs that outputs fail because the oracle was told the wrong model, template or settings."""

from collections.abc import Mapping, Sequence

import numpy as np

from mtp_jax.oracle.case import Case
from mtp_jax.oracle.endings import final_loop
from mtp_jax.oracle.findings import Finding
from mtp_jax.oracle.tolerance import Tolerance

_NEARLY_ALL = 0.9


def wrong_model(failed: Mapping[Case, Tolerance], outputs: int) -> str | None:
    """Nearly every output is wrong throughout, and as often at its first token as later.

    The first token comes from prefill, which speculation leaves alone.
    """
    if len(failed) < _NEARLY_ALL * outputs or not failed:
        return None
    wrong = [case.margin > tolerance.usual for case, tolerance in failed.items()]
    tokens = [case.evidence.margin > tolerance.usual for case, tolerance in failed.items()]
    first = np.mean([x[0] for x in wrong])
    throughout = np.concatenate(wrong).mean()
    late = np.concatenate([x[len(x) // 2 :] for x in tokens])
    stuck = np.mean([len(set(case.output.tokens[:8])) == 1 for case in failed]) > 0.5
    if first < throughout / 2 or not first or late.mean() < 0.05 or stuck:
        return None
    return (
        "nearly every output is wrong from its first token on, as with another model, template or "
        "quantisation; check those, and give --baseline for a quantised engine"
    )


def wrong_settings(
    failed: Mapping[Case, Finding], outputs: int, pooled: Finding | None, cases: Sequence[Case]
) -> str | None:
    """Parameters that no row states, and outputs that look like the model's under other ones."""
    suspects = list(failed) or [case for case in cases if not case.output.greedy]
    sources = {case.output.source for case in suspects}
    kinds = {finding.kind for finding in (*failed.values(), pooled) if finding}
    if "row" in sources or not kinds:
        return None
    taken = f"the sampling parameters, from the {' and '.join(sorted(sources))},"
    if kinds == {"sharp"}:
        return f"{taken} look wrong: the output is greedy or colder, so give its --temperature"
    # Log-probabilities that are scaled by another temperature are all wrong from the start.
    early = [finding.at for finding in failed.values() if (finding.at or 0) < 8]
    if "logprob" in kinds and ("flags" in sources or len(early) < _NEARLY_ALL * outputs):
        return None
    if (not pooled and len(failed) < outputs / 2) or not all(map(_may_be_sampled, suspects)):
        return None
    if "flags" in sources and not _even(suspects):
        return None
    return f"{taken} look wrong: the output is like the model's under others, so state them"


def _may_be_sampled(case: Case) -> bool:
    """At a temperature near 1 or below."""
    surprise = -case.evidence.raw
    entropy = case.evidence.entropy
    loop = final_loop(case.output.tokens)
    forced = loop and surprise[loop.start :].mean() > entropy[loop.start :].mean() + 1
    excess = np.cumsum(np.append(0, surprise - 1.25 * entropy - 0.5))
    return not forced and (excess - np.minimum.accumulate(excess)).max() < 20


def _even(cases: Sequence[Case]) -> bool:
    """Whether tokens leave the sampler's set as often at the start as later, by enough evidence."""
    outside = [case.evidence.margin > 0 for case in cases]
    start = np.concatenate([x[:16] for x in outside])
    return start.sum() >= 4 and start.mean() >= np.concatenate(outside).mean() / 2
