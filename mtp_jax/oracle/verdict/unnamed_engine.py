"""The other ways to read outputs whose engine is not named, for when they fail as first read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mtp_jax.oracle.inputs.outputs import Output, Reader
from mtp_jax.oracle.inputs.request import ENGINES, UNKNOWN
from mtp_jax.oracle.verdict.findings import Fits

_CANDIDATES = "llama.cpp", "vllm-offline", "sglang", "transformers"


def other_readings(reader: Reader, fits: Fits) -> Iterator[dict[Output, Output]]:
    """For each engine that could make a difference, map outputs to how that engine's would be read.

    The temperature stays as it was, since a wrong one is reported rather than guessed.
    """
    unnamed = [one.output for one in fits.scored if one.output.engine is UNKNOWN]
    failed = {fit.scored.output for fit in fits.misfits}
    seen = [[_sampler(output) for output in unnamed]]
    for name in _CANDIDATES:
        readings = [reader.output(one.row, one.id, ENGINES[name]) for one in unnamed]
        readings = [
            _at_temperature_of(old, new) for old, new in zip(unnamed, readings, strict=True)
        ]
        changed = {
            old: new
            for old, new in zip(unnamed, readings, strict=True)
            if _sampler(old) != _sampler(new) and new.can_be_scored
        }
        samplers = list(map(_sampler, readings))
        could_help = changed and (fits.pooled or not failed.isdisjoint(changed))
        if could_help and samplers not in seen:
            seen.append(samplers)
            yield changed


def _at_temperature_of(old: Output, new: Output) -> Output:
    params = replace(new.params, temperature=old.params.temperature)
    return replace(new, params=params, temperature_source=old.temperature_source)


def _sampler(output: Output) -> tuple[Any, ...]:
    """All that decides how an output is scored, leaving out what has no effect on this one."""
    params = output.params
    rules = output.rules
    filters = max(params.top_k, 0), params.top_p, params.min_p
    penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
    order = rules.filters_before_temperature, rules.min_p_last, rules.may_filter_jointly
    counted = rules.repetition_counts_prompt, rules.penalty_window
    is_filtered = not output.greedy and filters[1:] != (1, 0)
    return (
        len(output.prompt),
        len(output.tokens),
        None if output.greedy else filters,
        order if is_filtered else None,
        (penalties, counted) if penalties != (1, 0, 0) else None,
        params.ignore_eos and rules.bans_end_tokens,
        output.engine.ends_from if params.min_tokens else (),
    )
