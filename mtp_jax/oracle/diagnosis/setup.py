"""Hypotheses that the engine is right, and was given another prompt, sampler or precision."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mtp_jax.errors import InputError
from mtp_jax.oracle.diagnosis.sample import WINDOW, Run, Sample, Suspect
from mtp_jax.oracle.inputs.outputs import Output, Reader
from mtp_jax.oracle.inputs.request import Source
from mtp_jax.oracle.scoring.precision import BLOCK_CACHES, Precision
from mtp_jax.oracle.scoring.rescore import ScoredOutput, rescore
from mtp_jax.oracle.verdict.cause import Cause
from mtp_jax.oracle.verdict.findings import Fits, Kind, find_misrouting
from mtp_jax.utils.json_fields import optional_object

_SYSTEM_PROMPTS = (
    "You are a helpful assistant.",
    "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
)
_TEMPERATURES = 0.1, 0.3, 0.6, 0.8, 1.0, 1.3, 2.0
_TYPICAL = 6  # Outputs.
_FAR = 4  # Times the noise.
_STRONG = 5  # A log-likelihood ratio.
# From the finest to the coarsest.
_PRECISIONS = (
    *map(Precision, ("float32", "float16", "bfloat16")),
    Precision("bfloat16", "fp8"),
    Precision("fp8"),
    Precision("fp8", "fp8"),
)
_ASK_FOR_IDS = "Ask the engine for return_token_ids, which gives the prompt that it really used."


def other_prompts(sample: Sample, reader: Reader) -> list[Cause]:
    if any(suspect.output.prompt_confirmed for suspect in sample.suspects):
        return []
    variants = [dict(_variants(one.output, reader, sample)) for one in sample.suspects]
    found = []
    for name in variants[0]:
        if all(name in own for own in variants):
            explained = sample.explained(sample.rescored([Run(own[name]) for own in variants]))
            found += sample.cause("template", explained, name, _ASK_FOR_IDS)
    evidence = (
        "The outputs are off from their first tokens, and the engine did not give its prompt."
    )
    otherwise = Cause("template", "possible", evidence, _ASK_FOR_IDS)
    return [max(found, key=lambda cause: cause.explained, default=otherwise)]


def _variants(output: Output, reader: Reader, sample: Sample) -> Iterator[tuple[str, Output]]:
    row: dict[str, Any] = dict(output.row)
    text = row.pop("prompt", None)
    messages = list(row.get("messages") or reader.messages_for(text))
    variables = optional_object(row, "chat_template_kwargs")
    changes: dict[str, dict[str, Any]] = {
        "with the chat template": {},
        "with no chat template": {"prompt": messages[-1].get("content")},
        "with no system prompt": {"messages": [x for x in messages if x.get("role") != "system"]},
    }
    for thinks in (True, False):
        changed = {**variables, "enable_thinking": thinks}
        changes[f"with enable_thinking={thinks}"] = {"chat_template_kwargs": changed}
    for system in _SYSTEM_PROMPTS:
        changed_messages = [{"role": "system", "content": system}, *messages]
        changes[f"with the system prompt {system!r}"] = {"messages": changed_messages}
    room = sample.scorer.capacity.max_model_len - len(output.tokens)
    for name, change in changes.items():
        with suppress(InputError):  # The template may refuse it, or there may be none.
            prompt = reader.prompt(row | {"messages": messages} | change)
            if prompt != output.prompt and len(prompt) <= room:
                yield name, replace(output, prompt=prompt, routes=None)


def other_sampling(sample: Sample, fits: Fits) -> list[Cause]:
    """Find the temperature at which the tokens are likeliest, and see if it fits the rest too.

    An engine that departs from what a request states is at fault itself.
    """
    trials = []
    for temperature in _TEMPERATURES:
        scored = sample.rescored([Run(_at(temperature, one.output)) for one in sample.suspects])
        pairs = list(zip(sample.suspects, scored, strict=True))
        is_off = [
            new.logprob_fit.margin > old.scored.noise[: old.window.stop] for old, new in pairs
        ]
        likelihood = sum(float(one.evidence.scaled_logprob.sum()) for one in scored)
        too_flat = sum(float(one.evidence.log_ratios[:, -2].sum()) for one in scored)
        trials.append((np.concatenate(is_off).mean() < 0.1, likelihood, temperature, too_flat))
    logprobs_fit, _, temperature, too_flat = max(trials)
    has_right_logits = all(one.has_right_logits for one in sample.suspects)
    others_fit = _others_fit(sample, fits)
    if not logprobs_fit or (others_fit and not has_right_logits):
        return []  # A damaged state also makes tokens look sampled.
    evidence = f"The tokens are likeliest at a temperature near {temperature:g}"
    sources = {one.output.parameters_source for one in sample.suspects}
    is_stated = sources <= {Source.ROW, Source.FLAGS}
    if sources == {Source.ROW} or (is_stated and (others_fit or _first_tokens_fit(fits))):
        next_step = "Try speculation off, and check the draw that follows a rejected draft."
        evidence += ", but their settings were stated."
        return [Cause("faulty_sampler", "possible", evidence, next_step)]
    next_step = (
        "Pass the engine's own --temperature, --top-k and --top-p, and name it with --engine."
    )
    if all(one.has_logprobs for one in fits.scored) and not others_fit and too_flat < _STRONG:
        return [Cause("sampling", "likely", f"{evidence}, and their scores are right.", next_step)]
    return [Cause("sampling", "possible", f"{evidence}.", next_step)]


def _others_fit(sample: Sample, fits: Fits) -> bool:
    """Whether, of the tokens with the suspects' settings, most are in outputs that pass."""
    temperatures = {one.output.params.temperature for one in sample.suspects}
    alike = [fit for fit in fits.each if fit.scored.output.params.temperature in temperatures]
    passing = [len(fit.scored.output.tokens) * (-1 if fit.finding else 1) for fit in alike]
    are_all_off = fits.pooled and (fits.pooled.kind != Kind.MARGINS or not fits.misfits)
    return not are_all_off and sum(passing) >= 0


def _first_tokens_fit(fits: Fits) -> bool:
    """Whether they speak against the distribution that the suspects' other tokens speak for."""
    ratios = [np.asarray(one.evidence.log_ratios) for one in fits.suspects]
    tilt = np.concatenate(ratios).sum(0).argmax()
    return bool(sum(own[0, tilt] for own in ratios) < -_STRONG)


def _at(temperature: float, output: Output) -> Output:
    params = replace(output.params, temperature=temperature, top_k=0, top_p=1.0, min_p=0.0)
    return replace(output, params=params, replay=None)


def _is_rounding(scored: list[ScoredOutput]) -> bool:
    ratios = np.concatenate([one.margin / one.noise for one in scored])
    if any(map(find_misrouting, scored)):
        return False
    return bool(np.mean(ratios > 1) <= 0.03 and np.mean(ratios > _FAR) <= 0.003)


def coarser_precision(sample: Sample, fits: Fits) -> list[Cause]:
    """Rounding moves every output, from its first token on, and never by very much.

    Coarser rounding would also cover a slight fault of any other kind, so it is never "likely".
    """
    if not fits.pooled:
        return []
    # Only log-probabilities show rounding in an output whose tokens it has not changed.
    fit_well = [_is_rounding([one]) for one in fits.scored if one.has_logprobs]
    if 4 * sum(fit_well) > len(fit_well):
        return []
    # The outputs that failed are those in which rounding happened to do most.
    typical = [Suspect(one, 0, 2 * WINDOW) for one in fits.scored]
    spread = typical[:: max(len(typical) // _TYPICAL, 1)]
    chosen = Sample(sample.scorer, sample.precision, spread, _TYPICAL).suspects
    outputs = [one.output for one in chosen]
    worst = [one.output for one in sample.suspects]
    stated = sample.precision
    first = _PRECISIONS.index(stated if stated in _PRECISIONS else Precision("bfloat16")) + 1
    coarser = _PRECISIONS[first:]
    if stated.dtype == "int8":
        coarser = tuple(stated._replace(cache=cache) for cache in BLOCK_CACHES)
    for precision in coarser if outputs else ():
        scored = list(rescore(sample.scorer, [*outputs, *worst], precision))
        covers_the_worst = all((one.margin < _FAR * one.noise).all() for one in scored)
        if covers_the_worst and _is_rounding(scored[: len(outputs)]):
            flags = f"--engine-dtype {precision.dtype}"
            flags += f" --kv-cache-dtype {precision.cache}" * (precision.cache != "auto")
            found = f"The rounding of {precision} explains a sample of the outputs."
            return [
                Cause("precision", "possible", found, f"If the engine uses that, pass {flags}.")
            ]
    return []
