"""Works out the sampling parameters that an engine used for a row."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from mtp_jax.errors import InputError, require_int
from mtp_jax.oracle.conventions import Conventions, Rules
from mtp_jax.oracle.request_fields import ALIASES, CONSTRAINTS, SAMPLING, asks_for
from mtp_jax.sampling.params import Role, SamplingParams, parameter_names
from mtp_jax.sampling.structured import StructuredOutputsParams
from mtp_jax.text.frontend import Frontend
from mtp_jax.utils.json_fields import JsonObject, require_list

_WHOLE_CONTEXT = 2**31
_SGLANG_FIELDS = {"json_schema": "guided_json", "regex": "guided_regex"}


class Parameters(NamedTuple):
    params: SamplingParams
    temperature_source: str
    filters_stated: bool
    rules: Rules
    unmodelled: list[str]  # Those whose values we cannot follow.


def check_sampling(given: Mapping[str, Any]) -> None:
    """Raise an InputError unless `given` holds only valid parameters that the oracle uses."""
    if unknown := given.keys() - set(SAMPLING):
        raise InputError(f"there is no option or sampling parameter {min(unknown)}")
    replace(SamplingParams(max_tokens=None), **given)


def parameters_of(
    row: JsonObject, flags: Mapping[str, Any], engine: Conventions, frontend: Frontend
) -> Parameters:
    stated = _stated(row, engine)
    unmodelled = []
    if _biases_text(stated.get("logit_bias")):
        unmodelled.append("logit_bias")
        del stated["logit_bias"]
    configured = frontend.sampling_defaults
    # Each source overrides those before it.
    sources: dict[str, Mapping[str, Any]] = {
        "default": {"temperature": 1.0, "max_tokens": None, **engine.defaults},
        "generation config": {
            name: configured[name] for name in engine.from_generation_config if name in configured
        },
        "flags": flags,
        "row": stated,
    }
    given: dict[str, Any] = {}
    for source, values in sources.items():
        given |= values
        if "temperature" in values:
            temperature_source = source
    params = SamplingParams(**given)
    constraints = [name for name in CONSTRAINTS if asks_for(name, row)]
    try:
        params = _with_constraints(params, {name: row[name] for name in constraints}, row)
    except InputError:
        unmodelled += constraints or ["tools"]
    ids = params.stop_token_ids, params.logit_bias, params.allowed_token_ids
    frontend.check_ids([token for some in ids for token in some or ()])
    if 0 < params.temperature < engine.least_temperature:
        params.temperature = engine.least_temperature

    rules = engine.rules
    if rules.penalty_window is not None and "repeat_last_n" in row:
        window = require_int("repeat_last_n", row["repeat_last_n"], -1)
        rules = replace(rules, penalty_window=_WHOLE_CONTEXT if window < 0 else window)
    adds = params.presence_penalty or params.frequency_penalty or params.logit_bias
    if not rules.repetition_counts_prompt and params.repetition_penalty != 1 and adds:
        unmodelled.append("repetition_penalty")  # SGLang combines it with those in its own order.
    filters_stated = {"top_k", "top_p"} <= {*flags, *stated}
    return Parameters(params, temperature_source, filters_stated, rules, unmodelled)


def _with_constraints(params: SamplingParams, asked: JsonObject, row: JsonObject) -> SamplingParams:
    body = {_SGLANG_FIELDS.get(name, name): value for name, value in asked.items()}
    body |= {name: row.get(name) for name in ("tools", "tool_choice", "parallel_tool_calls")}
    own = {name: body[name] for name in parameter_names(Role.CONSTRAINT) if name in body}
    own["structured_outputs"] = StructuredOutputsParams.from_request(body)
    return replace(params, **own)


def _stated(row: JsonObject, engine: Conventions) -> dict[str, Any]:
    """The parameters that a row sets, under our names and in our form."""
    ignored = set(engine.ignored_fields).intersection(row.get("request_fields", ()))
    named = {ALIASES.get(name, name): value for name, value in row.items() if name not in ignored}
    stated = {name: named[name] for name in SAMPLING if name in named}
    if row.get("do_sample") is False:
        stated["temperature"] = 0
    # llama.cpp writes "no limit" and "greedy" as negative numbers, and biases as a list.
    if stated.get("max_tokens") == -1:
        stated["max_tokens"] = None
    temperature = stated.get("temperature")
    if engine.name == "llama.cpp" and isinstance(temperature, int | float):
        stated["temperature"] = max(temperature, 0)
    if isinstance(stated.get("logit_bias"), list):
        stated["logit_bias"] = dict(map(_token_and_bias, stated["logit_bias"]))
    return stated


def _token_and_bias(entry: object) -> tuple[Any, Any]:
    """Read a pair or an object. A bias of false or null bans the token."""
    if isinstance(entry, Mapping):
        entry = [entry.get("token"), entry.get("bias")]
    pair = require_list("each item of logit_bias", entry)
    if len(pair) != 2 or not isinstance(pair[0], int | str):
        raise InputError(f"each item of logit_bias must be a token and a bias, not {entry!r:.60}")
    token, bias = pair
    return token, -math.inf if bias is None or bias is False else bias


def _biases_text(biases: object) -> bool:
    """llama.cpp also takes text in place of a token's id."""
    keys = biases if isinstance(biases, Mapping) else ()
    return any(isinstance(key, str) and not key.isdecimal() for key in keys)
