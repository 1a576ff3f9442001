"""A judgement as plain data: what `--json` writes and `verify` returns."""

from collections import Counter
from typing import Any

from mtp_jax.oracle.endings import final_loop
from mtp_jax.oracle.findings import FALSE_ALARM_RATE
from mtp_jax.oracle.judge import VERDICTS, Judgement, Ruling
from mtp_jax.oracle.oracle import Oracle
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.reading import SAMPLING
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.text.frontend import Frontend

Report = dict[str, Any]
EXIT_CODES = {"exact": 0, "noise": 0, "corrupted": 1, "faulty": 1, "inconclusive": 3}
_PLAIN = SamplingParams(max_tokens=None)


def report(oracle: Oracle, judgement: Judgement, warnings: list[str]) -> Report:
    rulings = judgement.rulings
    pooled = judgement.pooled
    if count := sum(x.output.retokenised for x in rulings):
        caveat = "they may not be the engine's, and a slight fault is then inconclusive"
        warnings = [*warnings, f"the text of {count} outputs was re-tokenised; {caveat}"]
    if count := sum(x != x for ruling in rulings for x in ruling.output.logprobs or ()):
        warnings = [*warnings, f"the engine gave no log-probability for {count} of its tokens"]
    parameters = Counter((x.output.source, _parameters(x.output)) for x in rulings)
    return {
        "verdict": judgement.verdict,
        "summary": _summary(judgement),
        "model": str(oracle.options.model or "the demo"),
        "engine_dtype": oracle.engine_dtype,
        "parameters": [
            {"sequences": count, "source": source, "values": values}
            for (source, values), count in parameters.items()
        ],
        "pooled": pooled and pooled.reason,
        "false_alarm_rate": FALSE_ALARM_RATE,
        "warnings": warnings,
        "sequences": [_sequence(x, oracle.reader.frontend) for x in rulings],
    }


def spelled(token: int, frontend: Frontend) -> str:
    return (frontend.tokenizer and frontend.tokenizer.decode([token])) or f"<{token}>"


def _summary(judgement: Judgement) -> str:
    counts = Counter(x.verdict for x in judgement.rulings)
    kinds = [x for x in VERDICTS if counts[x]]
    parts = [", ".join(f"{counts[kind]} {kind}" for kind in kinds) or "no output"]
    if judgement.doubt or (judgement.pooled and not counts["corrupted"]):
        parts.append(judgement.doubt or judgement.pooled.reason)  # type: ignore[union-attr]
    elif counts["corrupted"] == len(judgement.rulings) > 3:
        parts.append("as all of them fail, confirm that the engine passes with speculation off")
    return "; ".join(parts)


def _parameters(output: Output) -> str:
    """Those that shape the distribution, but for the ones that are off."""
    given = {name: getattr(output.params, name) for name in SAMPLING if "stop" not in name}
    del given["max_tokens"]
    if output.greedy:
        given = {name: x for name, x in given.items() if name not in ("top_k", "top_p", "min_p")}
    return " ".join(
        f"{name}={value!s:.60}"
        for name, value in given.items()
        if name == "temperature" or value not in (getattr(_PLAIN, name), -1 * (name == "top_k"))
    )


def _sequence(ruling: Ruling, frontend: Frontend) -> Report:
    output = ruling.output
    case = ruling.case
    tolerance = ruling.tolerance
    at = ruling.finding.at if ruling.finding else None
    about = {
        "id": output.id,
        "verdict": ruling.verdict,
        "first_bad_token": at,
        "reason": ruling.reason,
        "tokens": len(output.tokens),
        "finish_reason": output.finish_reason,
        "loop": _loop(ruling),
    }
    about |= dict.fromkeys(["token", "text", "expected", "expected_text", "margin", "tolerance"])
    if at is None or case is None or tolerance is None or ruling.finding is None:
        return about
    about |= {"token": output.tokens[at], "text": spelled(output.tokens[at], frontend)}
    if ruling.finding.kind in ("stop", "limit"):
        return about
    if output.greedy or ruling.finding.kind == "token":  # Otherwise the token itself may stand.
        expected = int(case.evidence.best[at])
        about |= {"expected": expected, "expected_text": spelled(expected, frontend)}
    return about | {"margin": float(case.margin[at]), "tolerance": float(tolerance.usual[at])}


def _loop(ruling: Ruling) -> Report | None:
    case = ruling.case
    tolerance = ruling.tolerance
    if case is None or tolerance is None or not (loop := final_loop(ruling.output.tokens)):
        return None
    evidence = case.evidence
    repeats = slice(loop.start + loop.period, None)
    allowed = (evidence.margin <= tolerance.usual)[repeats].mean() > 0.95
    likely = (evidence.processed[:, 0] + evidence.entropy)[repeats].mean() > -1
    own = bool(allowed and (ruling.output.greedy or likely))
    words = "the model itself prefers it" if own else "the model does not prefer it"
    if own and ruling.finding and (ruling.finding.at or 0) < loop.start:
        words = "the model prefers it, given the damaged text before it"
    elif own:
        words += ", so the loop is not corruption"
    reason = f"it loops from token {loop.start}, every {loop.period}; {words}"
    return {"start": loop.start, "period": loop.period, "models_own": own, "reason": reason}
