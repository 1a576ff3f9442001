"""A judgement as plain data, which `--json` writes and `verify` returns, and as sentences."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from mtp_jax.oracle.inputs.outputs import Output, Reader, final_loop
from mtp_jax.oracle.inputs.request import SAMPLING, Source, unread_columns
from mtp_jax.oracle.scoring.precision import Precision
from mtp_jax.oracle.verdict.decide import Judgement, OutputVerdict, Verdict
from mtp_jax.oracle.verdict.findings import FALSE_ALARM_RATE, Kind
from mtp_jax.sampling.params import Role, SamplingParams, parameter_names
from mtp_jax.text.frontend import Frontend
from mtp_jax.version import __version__

Report = dict[str, Any]
# The model would repeat itself if it allows this share of a loop, and the tokens are on average no
# more surprising than the entropy plus this many nats.
_ALLOWED_IN_A_LOOP = 0.95
_LOOP_SLACK = 1

_HEADLINES = {
    Verdict.EXACT: "No corruption found",
    Verdict.NOISE: "No corruption found",
    Verdict.CORRUPTED: "Corruption found",
    Verdict.INCONCLUSIVE: "The result is inconclusive",
    Verdict.FAULTY: "The server is faulty, though no corruption was found",
}
_TEMPERATURE_SOURCES = {
    Source.ROW: "Used temperature {temperature:g} for {outputs} (from the input)",
    Source.FLAGS: "Assumed temperature {temperature:g} for {outputs} (from --temperature)",
    Source.GENERATION_CONFIG: (
        "Assumed temperature {temperature:g} for {outputs} (from the generation config)"
    ),
    Source.DEFAULT: "Assumed temperature {temperature:g} for {outputs} (the default)",
}
_ENGINE_SOURCES = {
    Source.ROW: "Used the conventions of {name} for {outputs} (from the input).",
    Source.FLAGS: "Assumed the conventions of {name} for {outputs} (from --engine).",
    Source.BEST_FIT: (
        "Assumed the conventions of {name} for {outputs} (they fit best; see --engine)."
    ),
    Source.NONE: "Assumed the usual conventions for {outputs} (no engine is named; see --engine).",
}
_REPLAYED = "Replayed the seeds of {outputs}, in the way of {recipe}."
_NOT_REPLAYED = (
    "Could not replay the seeds of {outputs}, whose sampled tokens are judged by their likelihood."
)
_ONLY_END_AN_OUTPUT = "max_tokens", "stop", "stop_token_ids"
_DEFAULTS = SamplingParams(max_tokens=None)


def build_report(
    judgement: Judgement, reader: Reader, precision: Precision, warnings: list[str]
) -> Report:
    outputs = [result.output for result in judgement.results]
    groups = Counter(
        (output.temperature_source, as_text(active_parameters(output))) for output in outputs
    )
    return {
        "verdict": str(judgement.verdict),
        "summary": summarise(judgement.verdict, judgement, str(precision)),
        "version": __version__,
        "engine_versions": engine_versions(output.row for output in outputs),
        "model": reader.model,
        "engine_dtype": precision.dtype,
        "kv_cache_dtype": precision.cache,
        "engines": [
            {"sequences": count, "engine": name, "source": str(source)}
            for (name, source), count in engines_of(judgement).items()
        ],
        "parameters": [
            {"sequences": count, "source": str(source), "values": values}
            for (source, values), count in groups.items()
        ],
        "seeds": [
            {"sequences": count, "replayed_as": recipe}
            for recipe, count in _replays(judgement).items()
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
        "sequences": [_sequence(result, reader.frontend) for result in judgement.results],
    }


def engine_versions(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return sorted({f"{row['engine_version']!s:.100}" for row in rows if row.get("engine_version")})


def describe_origin(report: Report) -> str:
    """What a maintainer needs in order to repeat the check."""
    engines = ", ".join(report["engine_versions"]) or "an engine that did not give its version"
    return f"mtp-jax {report['version']} checked {engines}. The command was: {report['command']}"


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
    given = [
        output for output in outputs if output.can_be_scored and output.row.get("routed_experts")
    ]
    if count := sum(output.routes is None for output in given):
        warnings.append(
            f"The routed experts of {counted(count, 'output')} were not followed, because they do "
            "not match the tokens."
        )
    if names := sorted({name for output in outputs for name in unread_columns(output.row)}):
        warnings.append(f"These columns were taken to be labels: {', '.join(names):.200}.")
    return warnings


def _sequence(result: OutputVerdict, frontend: Frontend) -> Report:
    output = result.output
    finding = result.finding
    position = finding.position if finding else None
    entry: Report = {
        "id": output.id,
        "verdict": str(result.verdict),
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
    if output.greedy or finding.kind == Kind.TOKEN:  # Otherwise the sampler allows this token.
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
    is_allowed = (evidence.token_margin <= result.tolerance.soft)[
        repeats
    ].mean() > _ALLOWED_IN_A_LOOP
    is_likely = (evidence.processed_logprob_bounds[:, 0] + evidence.entropy)[
        repeats
    ].mean() > -_LOOP_SLACK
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


def counted(count: int, noun: str) -> str:
    """Return, for example, "1 output" or "8 outputs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def summarise(verdict: Verdict, judgement: Judgement, engine_dtype: str) -> str:
    """State the overall verdict, count the outputs by their own verdicts, and add any advice."""
    counts = Counter(result.verdict for result in judgement.results)
    tally = _tally(counts, engine_dtype)
    if judgement.doubt:
        return f"{_HEADLINES[verdict]}: {tally}. {judgement.doubt}"
    if judgement.pooled and not counts[Verdict.CORRUPTED]:
        return f"{_HEADLINES[verdict]}, though in no single output. {judgement.pooled.reason}"
    summary = f"{_HEADLINES[verdict]}: {tally}."
    if counts[Verdict.CORRUPTED] == counts.total() > 3:
        summary += " Since they all fail, confirm that the engine passes with speculation off."
    return summary


def explain(sequence: Mapping[str, Any]) -> str:
    """Explain the verdict on one entry of a report's `sequences`."""
    sentences = []
    position = sequence["first_bad_token"]
    if sequence["expected"] not in (None, sequence["token"]):
        sentences.append(
            f"Token {position} is {sequence['text']!r}, "
            f"where the model predicts {sequence['expected_text']!r}."
        )
    elif position is not None:
        sentences.append(f"The first bad token is token {position}.")
    sentences.append(sequence["reason"])
    if sequence["loop"]:
        sentences.append(sequence["loop"]["reason"])
    return " ".join(sentences)


def describe_parameters(judgement: Judgement) -> list[str]:
    """Return a sentence for each set of parameters and of conventions that was assumed."""
    groups: Counter[tuple[Source, float, str]] = Counter()
    for result in judgement.results:
        output = result.output
        others = active_parameters(output)
        del others["temperature"]
        groups[output.temperature_source, output.params.temperature, as_text(others)] += 1

    sentences = []
    for (source, temperature, text), count in groups.items():
        template = _TEMPERATURE_SOURCES[source]
        start = template.format(temperature=float(temperature), outputs=counted(count, "output"))
        sentences.append(f"{start}, with {text}." if text else f"{start}.")
    for (name, source), count in engines_of(judgement).items():
        outputs = counted(count, "output")
        sentences.append(_ENGINE_SOURCES[source].format(name=name, outputs=outputs))
    for recipe, count in _replays(judgement).items():
        template = _REPLAYED if recipe else _NOT_REPLAYED
        sentences.append(template.format(recipe=recipe, outputs=counted(count, "output")))
    return sentences


def _replays(judgement: Judgement) -> Counter[str | None]:
    """Count the seeded, sampled outputs by the recipe that holds for all of their tokens."""
    scored = [result.output for result in judgement.results if result.scored]
    return Counter(
        output.replay.recipe if output.replay and output.is_determined else None
        for output in scored
        if output.seed is not None and not output.greedy
    )


def engines_of(judgement: Judgement) -> Counter[tuple[str, Source]]:
    """Count the outputs by whose conventions they were judged under, and how those were chosen."""
    outputs = (result.output for result in judgement.results)
    return Counter((output.engine.name, output.engine_source) for output in outputs)


def active_parameters(output: Output) -> dict[str, Any]:
    """Return the temperature, and the other parameters that shape the output's distribution."""
    active = {"temperature": output.params.temperature}
    for name in SAMPLING:
        value = getattr(output.params, name)
        is_idle_filter = output.greedy and name in parameter_names(Role.FILTER)
        is_off = value in (getattr(_DEFAULTS, name), {}) or (name, value) == ("top_k", -1)
        if not (name in _ONLY_END_AN_OUTPUT or is_idle_filter or is_off):
            active[name] = value
    return active


def as_text(parameters: Mapping[str, Any]) -> str:
    """llama.cpp reports its settings in float32, so only six digits of a float are shown."""
    shown = {name: float(f"{x:g}") if isinstance(x, float) else x for name, x in parameters.items()}
    return " ".join(f"{name}={value!s:.60}" for name, value in shown.items())


def _tally(counts: Counter[Verdict], engine_dtype: str) -> str:
    """Return, for example, "2 outputs are corrupted and 6 are within bfloat16 rounding error"."""
    states = {
        Verdict.CORRUPTED: "corrupted",
        Verdict.INCONCLUSIVE: "impossible to judge",
        Verdict.NOISE: f"within {engine_dtype} rounding error",
        Verdict.EXACT: "in exact agreement with float32",
    }
    verdicts = [verdict for verdict in Verdict if counts[verdict]]
    if not verdicts:
        return "there is no output to judge"
    if len(verdicts) == 1:
        subject = "the output is" if counts.total() == 1 else f"all {counts.total()} outputs are"
        return f"{subject} {states[verdicts[0]]}"
    clauses: list[str] = []
    for verdict in verdicts:
        count = counts[verdict]
        subject = str(count) if clauses else counted(count, "output")
        clauses.append(f"{subject} {'is' if count == 1 else 'are'} {states[verdict]}")
    return f"{', '.join(clauses[:-1])} and {clauses[-1]}"
