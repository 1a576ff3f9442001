"""A judgement as plain data, which `--json` writes and `verify` returns."""

import math
from collections import Counter
from typing import Any

from mtp_jax.oracle.endings import final_loop
from mtp_jax.oracle.findings import FALSE_ALARM_RATE
from mtp_jax.oracle.judge import Judgement, OutputVerdict
from mtp_jax.oracle.oracle import Oracle
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.request_fields import unread_columns
from mtp_jax.oracle.summary import active_parameters, as_text, counted, engines_of, summarise
from mtp_jax.text.frontend import Frontend

Report = dict[str, Any]
EXIT_CODES = {"exact": 0, "noise": 0, "corrupted": 1, "faulty": 1, "inconclusive": 3}


def build_report(oracle: Oracle, judgement: Judgement, warnings: list[str]) -> Report:
    outputs = [result.output for result in judgement.results]
    groups = Counter(
        (output.temperature_source, as_text(active_parameters(output))) for output in outputs
    )
    return {
        "verdict": judgement.verdict,
        "summary": summarise(judgement.verdict, judgement, str(oracle.precision)),
        "model": str(oracle.options.model or "the demo"),
        "engine_dtype": oracle.precision.dtype,
        "kv_cache_dtype": "fp8" if oracle.precision.fp8_cache else "auto",
        "engines": [
            {"sequences": count, "engine": name, "source": source}
            for (name, source), count in engines_of(judgement).items()
        ],
        "parameters": [
            {"sequences": count, "source": source, "values": values}
            for (source, values), count in groups.items()
        ],
        "pooled": judgement.pooled.reason if judgement.pooled else None,
        "false_alarm_rate": FALSE_ALARM_RATE,
        "diagnosis": [
            {
                "cause": cause.cause,
                "confidence": cause.confidence,
                "evidence": cause.evidence,
                "next_step": cause.next_step,
            }
            for cause in judgement.diagnosis
        ],
        "warnings": [*warnings, *_warnings(outputs)],
        "sequences": [_sequence(result, oracle.reader.frontend) for result in judgement.results],
    }


def token_text(token: int, frontend: Frontend) -> str:
    """Return a token's text, or its id in angle brackets if it has none."""
    text = frontend.tokenizer.decode([token]) if frontend.tokenizer else ""
    return text or f"<{token}>"


def _warnings(outputs: list[Output]) -> list[str]:
    warnings = []
    if count := sum(output.retokenised for output in outputs):
        warnings.append(
            f"The text of {counted(count, 'output')} was re-tokenised. Those tokens may not be the "
            "engine's, so a slight fault in them is reported as inconclusive."
        )
    if count := sum(math.isnan(value) for output in outputs for value in output.logprobs or ()):
        warnings.append(f"The engine gave no log-probability for {counted(count, 'token')}.")
    if count := sum(output.padding > 0 for output in outputs):
        warnings.append(f"Padding after the end token was left out of {counted(count, 'output')}.")
    if names := sorted({name for output in outputs for name in unread_columns(output.row)}):
        warnings.append(f"These columns were taken to be labels: {', '.join(names):.200}.")
    return warnings


def _sequence(result: OutputVerdict, frontend: Frontend) -> Report:
    output = result.output
    finding = result.finding
    position = finding.position if finding else None
    entry: Report = {
        "id": output.id,
        "verdict": result.verdict,
        "first_bad_token": position,
        "reason": result.reason,
        "tokens": len(output.tokens),
        "finish_reason": output.finish_reason,
        "loop": _loop(result),
        "token": None,
        "text": None,
        "expected": None,
        "expected_text": None,
        "margin": None,
        "tolerance": None,
    }
    if finding is None or position is None or result.scored is None or result.tolerance is None:
        return entry
    entry["token"] = output.tokens[position]
    entry["text"] = token_text(entry["token"], frontend)
    if finding.is_overrun:
        return entry
    entry["margin"] = float(result.scored.margin[position])
    entry["tolerance"] = float(result.tolerance.soft[position])
    if output.greedy or finding.kind == "token":  # Otherwise the sampler allows this token.
        entry["expected"] = int(result.scored.evidence.top_token[position])
        entry["expected_text"] = token_text(entry["expected"], frontend)
    return entry


def _loop(result: OutputVerdict) -> Report | None:
    """Describe the loop that ends an output, and say whether the model itself would repeat it."""
    loop = final_loop(result.output.tokens)
    if loop is None or result.scored is None or result.tolerance is None:
        return None
    evidence = result.scored.evidence
    repeats = slice(loop.start + loop.period, None)
    is_allowed = (evidence.token_margin <= result.tolerance.soft)[repeats].mean() > 0.95
    is_likely = (evidence.processed_logprob_bounds[:, 0] + evidence.entropy)[repeats].mean() > -1
    is_models_own = bool(is_allowed and (result.output.greedy or is_likely))
    if not is_models_own:
        cause = "The model would not repeat itself there."
    elif result.finding and (result.finding.position or 0) < loop.start:
        cause = "The model would repeat itself too, given the corrupted text before the loop."
    else:
        cause = "The model would repeat itself too, so the loop is not corruption."
    reason = f"From token {loop.start}, the output loops with a period of {loop.period}. {cause}"
    return {
        "start": loop.start,
        "period": loop.period,
        "models_own": is_models_own,
        "reason": reason,
    }
