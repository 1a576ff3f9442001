"""Judges a sweep's trials. The report has a row for each condition, and names the first to fail.

A miswired drafter leaves a server's outputs correct, and shows only in how few drafts are accepted.
So the server's acceptance is compared with our drafter's on the server's own outputs.
"""

import math
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from mtp_jax.engine.scoring import Scorer
from mtp_jax.errors import InputError
from mtp_jax.oracle.inputs.outputs import Output
from mtp_jax.oracle.inputs.replies import OutputFields
from mtp_jax.oracle.report.contents import Report, build_report, counted, engine_versions, summarise
from mtp_jax.oracle.scoring.drafts import matching_drafts
from mtp_jax.oracle.sweep.conditions import Condition
from mtp_jax.oracle.sweep.coverage import describe_coverage, untested
from mtp_jax.oracle.sweep.files import Trial
from mtp_jax.oracle.sweep.metrics import Acceptance
from mtp_jax.oracle.verdict.decide import Judgement, OutputVerdict, Verdict
from mtp_jax.oracle.verify import Oracle

_MIN_RATIO = 0.8  # Of the server's acceptance to ours. Rounding costs a correct head a few percent.
_STANDARD_ERRORS = 3
_MAX_NAMED = 8


@dataclass(frozen=True)
class _Failure:
    """A request that got no usable reply."""

    request: str
    error: str
    unanswered: bool = False


def analyse(
    oracle: Oracle, trials: Sequence[Trial], baseline: Sequence[Output]
) -> tuple[Judgement, Report]:
    # The outputs of all the trials are judged together, as the rows of one file would be.
    replies_by_trial = [
        [_read(oracle, row) for row in (*trial.rows, trial.recheck)] for trial in trials
    ]
    outputs = [x for replies in replies_by_trial for x in replies if isinstance(x, Output)]
    judgement = oracle.judge(outputs, baseline)
    verdicts = dict(zip(outputs, judgement.results, strict=True))

    rows = []
    for trial, replies in zip(trials, replies_by_trial, strict=True):
        *results, recheck = (verdicts[x] if isinstance(x, Output) else x for x in replies)
        rows.append(_condition_row(oracle, trial, results, recheck))
    failed = [row for row in rows if row["failed"]]

    report = build_report(judgement, oracle.reader, oracle.precision, [])
    report["engine_versions"] = engine_versions(row for trial in trials for row in trial.rows)
    report["untested"] = untested(trials)
    report["smallest_failing"] = failed[0]["name"] if failed else None
    report["conditions"] = rows
    report["findings"] = [f"{row['name']}: {' '.join(row['findings'])}" for row in failed]
    if failed:
        verdict = Verdict.CORRUPTED if judgement.verdict is Verdict.CORRUPTED else Verdict.FAULTY
        report["verdict"] = str(verdict)
        summary = summarise(verdict, judgement, str(oracle.precision))
        report["summary"] = f"{summary} The smallest failing condition is {failed[0]['name']}."
    report["summary"] += f" {describe_coverage(trials)}"
    return judgement, report


def _read(oracle: Oracle, row: OutputFields) -> Output | _Failure:
    prompt = row.get("prompt_token_ids")
    request = repr(row.get("id"))
    if isinstance(prompt, list):
        request += f" with a prompt of {counted(len(prompt), 'token')}"
    if "error" in row:
        return _Failure(request, str(row["error"]), bool(row.get("unanswered")))
    try:
        return oracle.reader.output(row, 0)
    except InputError as error:  # The reply is at fault, as with a token outside the vocabulary.
        return _Failure(request, f"the reply: {error}")


def _condition_row(
    oracle: Oracle,
    trial: Trial,
    results: list[OutputVerdict | _Failure],
    recheck: OutputVerdict | _Failure,
) -> Report:
    failures = [result for result in results if isinstance(result, _Failure)]
    judged = [result for result in results if isinstance(result, OutputVerdict)]
    outputs = [result.output for result in judged]
    num_corrupted = sum(result.verdict is Verdict.CORRUPTED for result in judged)
    theirs = trial.acceptance
    ours = _our_acceptance(oracle, outputs, theirs) if theirs and not failures else None

    findings = []
    if num_corrupted:
        findings.append(f"Corruption was found in {num_corrupted} of {len(results)} replies.")
    if failures:
        findings.append(
            f"{len(failures)} of {len(results)} requests failed "
            f"(the first error was: {failures[0].error})."
        )
        findings.append(_suspects(failures, recheck, trial.condition))
    has_gap = False
    if theirs and ours and falls_short(theirs, ours):
        has_gap = True
        findings.append(
            f"There is an acceptance gap: the server accepts {theirs.per_step:.2f} drafts per "
            f"step, and our drafter gets {ours.per_step:.2f} on the same text."
        )
    if finding := _recheck_finding(recheck, after_fault=bool(num_corrupted or failures)):
        findings.append(finding)

    lengths = [len(output.tokens) for output in outputs] or [0]
    num_at_limit = sum(output.finish_reason == "length" for output in outputs)
    return {
        "name": trial.condition.name,
        "concurrency": trial.condition.concurrency,
        "failed": bool(findings),
        "findings": findings,
        "requests": len(results),
        "mean": float(np.mean(lengths)),
        "median": float(np.median(lengths)),
        "p95": float(np.percentile(lengths, 95)),
        "max": max(lengths),
        "at_limit": num_at_limit / max(len(outputs), 1),
        "corrupted": num_corrupted / max(len(outputs), 1),
        "errors": len(failures),
        "recheck": "error" if isinstance(recheck, _Failure) else str(recheck.verdict),
        "acceptance": asdict(theirs) if theirs else None,
        "our_acceptance": asdict(ours) if ours else None,
        "acceptance_gap": has_gap,
    }


def _suspects(failures: list[_Failure], recheck: object, condition: Condition) -> str:
    """A server that dies fails one request of each client, and then all that are sent later."""
    if not isinstance(recheck, _Failure):
        return f"The first was {failures[0].request}."
    running = " or ".join(one.request for one in failures[: min(condition.concurrency, _MAX_NAMED)])
    return (
        f"The server broke during {running}. To get past that, restart it and pass "
        f"--skip {shlex.quote(condition.name)}."
    )


def _recheck_finding(recheck: OutputVerdict | _Failure, *, after_fault: bool) -> str | None:
    """Describe the request that was sent alone after a condition, if it tells anything."""
    if isinstance(recheck, _Failure):
        if recheck.unanswered:
            return f"Afterwards the server was down, so the sweep ended ({recheck.error})."
        return f"Afterwards a request sent alone failed ({recheck.error})."
    if recheck.verdict is Verdict.CORRUPTED:
        return "Afterwards a request sent alone was corrupted, so later conditions may be affected."
    return "Afterwards a request sent alone showed no corruption." if after_fault else None


def _our_acceptance(oracle: Oracle, outputs: list[Output], theirs: Acceptance) -> Acceptance | None:
    outputs = [output for output in outputs if output.can_be_scored]
    # SGLang does not report its number of drafts, nor do llama.cpp's replies, so
    # --num-speculative-tokens gives it.
    num_drafts = len(theirs.by_position or ()) or oracle.options.fixed_drafts or 1
    scorer = oracle.scorer(outputs)
    return our_acceptance(scorer, outputs, num_drafts) if num_drafts <= scorer.most_drafts else None


def our_acceptance(scorer: Scorer, outputs: Sequence[Output], k: int) -> Acceptance | None:
    """Simulate decoding `outputs` with k greedy drafts a step. Steps cut short are left out."""
    accepted_by_step = []
    for matches in matching_drafts(scorer, outputs, k):
        position = 0
        while position + k <= len(matches):
            accepted_by_step.append(matches[position])
            position += matches[position] + 1
    if not accepted_by_step:
        return None
    accepted = np.array(accepted_by_step)
    rates = [float(np.mean(accepted > depth)) for depth in range(k)]
    return Acceptance(sum(rates), rates, len(accepted))


def falls_short(theirs: Acceptance, ours: Acceptance) -> bool:
    """Whether the server accepts fewer drafts than rounding and chance explain, at any position."""
    our_rates = ours.by_position or []
    steps = min(ours.steps or 1, theirs.steps or math.inf)
    variances = [max(rate * (1 - rate), 1 / steps) / steps for rate in our_rates]
    slacks = [_STANDARD_ERRORS * math.sqrt(variance) for variance in variances]
    if theirs.by_position is None:
        return theirs.per_step < _MIN_RATIO * ours.per_step - sum(slacks)
    return any(
        their_rate < _MIN_RATIO * our_rate - slack
        for their_rate, our_rate, slack in zip(theirs.by_position, our_rates, slacks, strict=True)
    )
