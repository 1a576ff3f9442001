"""The sentences that sum up a judgement, in the terminal and on the HTML page."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from mtp_jax.oracle.judge import VERDICTS, Judgement
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.request_fields import SAMPLING
from mtp_jax.sampling.params import Role, SamplingParams, parameter_names

_HEADLINES = {
    "exact": "No corruption found",
    "noise": "No corruption found",
    "corrupted": "Corruption found",
    "inconclusive": "The result is inconclusive",
    "faulty": "The server is faulty, though no corruption was found",
}
_TEMPERATURE_SOURCES = {
    "row": "Used temperature {temperature:g} for {outputs} (from the input)",
    "flags": "Assumed temperature {temperature:g} for {outputs} (from --temperature)",
    "generation config": (
        "Assumed temperature {temperature:g} for {outputs} (from the generation config)"
    ),
    "default": "Assumed temperature {temperature:g} for {outputs} (the default)",
}
_ENGINE_SOURCES = {
    "row": "Used the conventions of {name} for {outputs} (from the input).",
    "flags": "Assumed the conventions of {name} for {outputs} (from --engine).",
    "best fit": "Assumed the conventions of {name} for {outputs} (they fit best; see --engine).",
    "none": "Assumed the usual conventions for {outputs} (no engine is named; see --engine).",
}
_ONLY_END_AN_OUTPUT = "max_tokens", "stop", "stop_token_ids"
_DEFAULTS = SamplingParams(max_tokens=None)


def counted(count: int, noun: str) -> str:
    """Return, for example, "1 output" or "8 outputs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def summarise(verdict: str, judgement: Judgement, engine_dtype: str) -> str:
    """State the overall verdict, count the outputs by their own verdicts, and add any advice."""
    counts = Counter(result.verdict for result in judgement.results)
    tally = _tally(counts, engine_dtype)
    if judgement.misconfiguration:
        return f"{_HEADLINES[verdict]}: {tally}. {judgement.misconfiguration}"
    if judgement.pooled and not counts["corrupted"]:
        return f"{_HEADLINES[verdict]}, though in no single output. {judgement.pooled.reason}"
    summary = f"{_HEADLINES[verdict]}: {tally}."
    if counts["corrupted"] == counts.total() > 3:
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
    groups: Counter[tuple[str, float, str]] = Counter()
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
    return sentences


def engines_of(judgement: Judgement) -> Counter[tuple[str, str]]:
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


def _tally(counts: Counter[str], engine_dtype: str) -> str:
    """Return, for example, "2 outputs are corrupted and 6 are within bfloat16 rounding error"."""
    states = {
        "corrupted": "corrupted",
        "inconclusive": "impossible to judge",
        "noise": f"within {engine_dtype} rounding error",
        "exact": "in exact agreement with float32",
    }
    verdicts = [verdict for verdict in VERDICTS if counts[verdict]]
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
