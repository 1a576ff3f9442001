"""From a sweep's trials to its report: a row for each condition, and the first that fails."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from mtp_jax.errors import located
from mtp_jax.oracle.judge import Judgement, Ruling
from mtp_jax.oracle.oracle import Oracle
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.replies import Row
from mtp_jax.oracle.report import Report, report
from mtp_jax.oracle.sweep.acceptance import Acceptance, falls_short, our_acceptance
from mtp_jax.oracle.sweep.files import Trial


def analyse(
    oracle: Oracle, trials: Sequence[Trial], baseline: Sequence[Output]
) -> tuple[Judgement, Report]:
    read = [[_read(oracle, row) for row in (*x.rows, x.recheck)] for x in trials]
    judgement = oracle.judge([x for each in read for x in each if isinstance(x, Output)], baseline)
    rulings = {x.output: x for x in judgement.rulings}
    rows = []
    findings = []
    for trial, each in zip(trials, read, strict=True):
        *results, recheck = (rulings[x] if isinstance(x, Output) else x for x in each)
        row = _row(oracle, trial, results, recheck)
        rows.append(row)
        findings += [f"{row['name']}: {'; '.join(row['findings'])}"] if row["findings"] else []

    result = report(oracle, judgement, _warnings(trials))
    first = next((row for row in rows if row["failed"]), None)
    if first:
        result["verdict"] = "corrupted" if judgement.verdict == "corrupted" else "faulty"
        smallest = f"The smallest failing condition is {first['name']}"
        result["summary"] = f"{smallest} ({result['summary']})"
    smallest_name = first and first["name"]
    return judgement, result | {
        "smallest_failing": smallest_name,
        "conditions": rows,
        "findings": findings,
    }


def _read(oracle: Oracle, row: Row) -> Output | str:
    """A reply that cannot be read is the server's fault, and so a finding."""
    try:
        with located("a reply"):
            return str(row["error"]) if "error" in row else oracle.reader.output(row, 0)
    except ValueError as error:
        return str(error)


def _row(
    oracle: Oracle, trial: Trial, results: list[Ruling | str], recheck: Ruling | str
) -> Report:
    rulings = [x for x in results if isinstance(x, Ruling)]
    errors = [x for x in results if isinstance(x, str)]
    corrupted = [x for x in rulings if x.verdict == "corrupted"]
    outputs = [x.output for x in rulings]
    theirs = trial.acceptance
    ours = None
    if theirs and not errors:
        ours = _ours(oracle, [x for x in outputs if x.tokens], theirs)

    findings = [f"{len(corrupted)} of {len(results)} replies are corrupted"] * bool(corrupted)
    if errors:
        findings.append(f"{len(errors)} of {len(results)} requests failed, first with {errors[0]}")
    if gap := bool(theirs and ours and falls_short(theirs, ours)):
        rates = f"{theirs.per_step:.2f} drafts a step, and our head {ours.per_step:.2f}"  # type: ignore[union-attr]
        findings.append(f"there is an acceptance gap: on the same text the server accepts {rates}")
    if isinstance(recheck, str):
        ending = "the server is down, and the sweep ends" if trial.recheck.get("unanswered") else ""
        findings.append(f"afterwards {ending or 'a request alone fails'}: {recheck}")
    elif recheck.verdict == "corrupted":
        findings.append("afterwards a request alone is corrupted, so later rows may be tainted")
    elif corrupted or errors:
        findings.append("afterwards a request alone is sound")

    lengths = [len(x.tokens) for x in outputs] or [0]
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
        "at_limit": sum(x.finish_reason == "length" for x in outputs) / (len(outputs) or 1),
        "corrupted": len(corrupted) / (len(outputs) or 1),
        "errors": len(errors),
        "recheck": "error" if isinstance(recheck, str) else recheck.verdict,
        "acceptance": theirs and asdict(theirs),
        "our_acceptance": ours and asdict(ours),
        "acceptance_gap": gap,
    }


def _ours(oracle: Oracle, outputs: list[Output], theirs: Acceptance) -> Acceptance | None:
    """SGLang does not say how many drafts it makes, so the engine's option does; or else one."""
    runner = oracle.engine(outputs).runner
    if not runner.setup.config.has_head:
        return None
    k = len(theirs.by_position or ()) or oracle.options.fixed_drafts or 1
    return our_acceptance(runner, outputs, k)


def _warnings(trials: Sequence[Trial]) -> list[str]:
    warnings = []
    if not any(x.acceptance for x in trials):
        warnings.append("the server's metrics show no speculation, so acceptance is not compared")
    cached = {row.get("cached_tokens") for x in trials if x.condition.warm for row in x.rows}
    if cached == {0}:
        warnings.append("no warm request hit the server's prefix cache, so that went untested")
    return warnings
