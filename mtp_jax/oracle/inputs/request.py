"""Works out what an engine did with a request: its conventions, and the parameters that it used.

The conventions were read from the source of vLLM 0.36.0, SGLang 1.0.1, llama.cpp f5e6915 and
transformers 5, and docs/engines.md has their table. A field of a request that is not known to be
harmless may have changed the output, which then cannot be judged.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from numbers import Integral
from typing import Any, NamedTuple

from mtp_jax.errors import InputError, require_int
from mtp_jax.sampling.params import Role, SamplingParams, parameter_names
from mtp_jax.sampling.structured import StructuredOutputsParams
from mtp_jax.text.frontend import Frontend
from mtp_jax.utils.json_fields import JsonObject, require_list

_FILTERS_AND_REPETITION = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


class Source(StrEnum):
    """Where a parameter, or the name of the engine, came from."""

    ROW = "row"
    FLAGS = "flags"
    GENERATION_CONFIG = "generation config"
    DEFAULT = "default"
    ENGINE_DEFAULTS = "engine's defaults"
    BEST_FIT = "best fit"
    NONE = "none"


@dataclass(frozen=True)
class Rules:
    """How an engine applies sampling parameters. The defaults are the rules of vLLM and our own."""

    filters_before_temperature: bool = False
    min_p_last: bool = False  # Otherwise it comes first, and so changes what top-p keeps.
    # Whether top-p may be taken over the whole vocabulary, and not over what top-k has kept.
    may_filter_jointly: bool = False
    repetition_counts_prompt: bool = True
    # If set, all penalties count so many of the latest tokens, whether of the prompt or the output.
    penalty_window: int | None = None
    bans_end_tokens: bool = False  # Under `ignore_eos`. Otherwise it only goes on past them.
    ignores_stop_tokens: bool = False  # Under `ignore_eos`, those of `stop_token_ids` too.


@dataclass(frozen=True)
class Conventions:
    name: str
    rules: Rules = Rules()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # Where they are not "off".
    # The parameters that it takes from the generation config, which override `defaults`.
    from_generation_config: tuple[str, ...] = ()
    ignored_fields: tuple[str, ...] = ()  # Those that another engine's requests would have.
    least_temperature: float = 0  # It raises a lower one to this, unless that is 0.
    pads: bool = False  # Whether its prompts and outputs may be padded to the length of a batch.
    # The keys of `Frontend.named_ends` that it looks under, or None for all of them.
    ends_from: tuple[str, ...] | None = ("generation", "tokenizer")
    end_spellings: tuple[str, ...] = ()  # It also ends at these, in any model.

    def end_tokens(self, frontend: Frontend) -> frozenset[int]:
        """If the places that it prefers name no token, an engine falls back on the config."""
        if self.ends_from is None:
            return frontend.end_tokens
        named = frontend.named_ends
        found = [named.get(place) or named["config"] for place in self.ends_from]
        spelled = map(frontend.tokenizer.token_id, self.end_spellings) if frontend.tokenizer else ()
        return frozenset(token for token in spelled if token is not None).union(*found)


VLLM = Conventions(
    "vllm",
    from_generation_config=(*_FILTERS_AND_REPETITION, "presence_penalty", "frequency_penalty"),
    ignored_fields=("max_new_tokens", "min_new_tokens", "n_predict", "repeat_penalty"),
    least_temperature=0.01,
)
SGLANG = Conventions(
    "sglang",
    Rules(
        min_p_last=True,
        may_filter_jointly=True,
        repetition_counts_prompt=False,
        ignores_stop_tokens=True,
    ),
    ignored_fields=("n_predict", "repeat_penalty"),
)
LLAMA_CPP = Conventions(
    "llama.cpp",
    Rules(
        filters_before_temperature=True, min_p_last=True, penalty_window=64, bans_end_tokens=True
    ),
    defaults={"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    from_generation_config=_FILTERS_AND_REPETITION,  # Its converter copies them into the GGUF file.
    ignored_fields=(
        *("repetition_penalty", "stop_token_ids"),
        *("min_tokens", "min_new_tokens", "max_new_tokens"),
    ),
    ends_from=("tokenizer",),
    end_spellings=(
        *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
        *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    ),
)
_OURS = (*_FILTERS_AND_REPETITION, "presence_penalty")

ENGINES = {
    one.name: one
    for one in (
        VLLM,
        replace(VLLM, name="vllm-offline", from_generation_config=()),
        SGLANG,
        replace(SGLANG, name="sglang-chat", from_generation_config=_FILTERS_AND_REPETITION),
        LLAMA_CPP,
        Conventions(
            "transformers",
            Rules(min_p_last=True),
            defaults={"top_k": 50},
            from_generation_config=_FILTERS_AND_REPETITION,
            pads=True,
            ends_from=("generation",),
        ),
        Conventions("mtp-jax", from_generation_config=_OURS, ends_from=None),
    )
}
UNKNOWN = Conventions(
    "unknown", Rules(may_filter_jointly=True), from_generation_config=_OURS, ends_from=None
)
"""What is assumed first of an engine that is not named."""


def certain_end_tokens(engine: Conventions, frontend: Frontend) -> frozenset[int]:
    """The engine's end tokens or, if it is not named, those of every engine."""
    engines = ENGINES.values() if engine is UNKNOWN else [engine]
    return frozenset.intersection(*(one.end_tokens(frontend) for one in engines))


SAMPLING = parameter_names(Role.TEMPERATURE, Role.FILTER, Role.PENALTY, Role.LENGTH, Role.STOP)
"""The sampling parameters that decide which tokens an output may hold."""

ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repeat_penalty": "repetition_penalty",
}
"""Other engines' names for our sampling parameters."""

_MODELLED = {
    *SAMPLING,
    *ALIASES,
    *("repeat_last_n", "do_sample", "sampling_params", "extra_body", "seed", "sampling_seed"),
    *("prompt", "prompt_token_ids", "input_ids", "text", "messages", "tools"),
    *("add_generation_prompt", "chat_template_kwargs"),
    *("routed_experts_prompt_start", "routed_experts_start_len"),
}
_HARMLESS = {
    # Who is asking, and how the request is scheduled or cached.
    *("model", "user", "metadata", "store", "service_tier", "priority", "request_id", "rid"),
    *("cache_salt", "extra_key", "prompt_cache_key", "cache_prompt", "n_cache_reuse", "id_slot"),
    *("custom_labels", "timeout", "extra_headers", "use_cache", "pad_token_id", "backend_sampling"),
    # How many samples there are, and how drafts are made.
    *("n", "n_cmpl", "num_return_sequences", "trace"),
    # What is reported, and how. Every field that starts with `return_` is of this kind too.
    *("stream", "stream_options", "stream_interval", "logprobs", "top_logprobs", "n_probs"),
    *("prompt_logprobs", "logprob_token_ids", "logprob_start_len", "top_logprobs_num"),
    *("token_ids_logprob", "post_sampling_probs", "timings_per_token", "verbose", "detokenize"),
    *("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("no_stop_trim", "include_reasoning", "separate_reasoning", "stream_reasoning"),
    *("reasoning_format", "reasoning_in_content", "chat_format", "preserved_tokens"),
    *("generation_prompt", "parallel_tool_calls", "output_scores", "output_logits", "log_metrics"),
    # These can only end an output early.
    *("stop_regex", "t_max_predict_ms", "n_indent", "max_length"),
    # These only tune a feature that another field switches on.
    *("length_penalty", "dynatemp_exponent", "xtc_threshold", "mirostat_tau", "mirostat_eta"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("adaptive_decay", "grammar_lazy", "grammar_triggers", "n_keep", "n_discard"),
}
_HARMLESS_PREFIXES = "return_", "speculative."

_LLAMA_CPP_SAMPLERS = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature"
_OFF: tuple[Any, ...] = False, "", [], {}
CONSTRAINTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("structured_outputs", "json_schema", "regex"), _OFF),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), _OFF),
    **dict.fromkeys(("guided_json_object", "guided_whitespace_pattern"), _OFF),
    **dict.fromkeys(("bad_words", "allowed_token_ids"), _OFF),
    "thinking_token_budget": (-1,),
    "response_format": (*_OFF, {"type": "text"}),
    "tool_choice": ("auto", "none"),
}
"""The fields that rule tokens out, each with the values at which it does nothing."""
# Features that we do not model, each with the values at which it does nothing. False equals 0.
_FEATURES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("ebnf", "grammar", "structural_tag", "echo"), _OFF),
    **dict.fromkeys(("use_beam_search", "no_repeat_ngram_size", "lora", "lora_path"), _OFF),
    **dict.fromkeys(("dynatemp_range", "xtc_probability", "dry_multiplier", "mirostat"), _OFF),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "truncated"), _OFF),
    **dict.fromkeys(("watermark", "watermarking"), _OFF),
    **dict.fromkeys(("best_of", "num_beams", "typical_p"), (1,)),
    **dict.fromkeys(("max_thinking_tokens", "reasoning_budget_tokens", "adaptive_target"), (-1,)),
    "top_n_sigma": (-1, 0),
    "min_keep": (0, 1),
    "samplers": (_LLAMA_CPP_SAMPLERS.split(),),
}
# The same for features that change only the prompt, and so do not matter if the reply gives that.
_PROMPT_FEATURES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("chat_template", "documents", "continue_final_message", "suffix"), _OFF),
    **dict.fromkeys(("reasoning_effort", "truncate_prompt_tokens", "truncation_side"), ()),
    **dict.fromkeys(("enable_thinking", "verbosity"), ()),
    "add_special_tokens": (True, False),  # Qwen's tokenizers add none.
}
_OF_A_ROW = {
    *("id", "custom_id", "token_ids", "finish_reason", "error", "engine", "attention_mask"),
    *("prompt_tokens", "completion_tokens", "cached_tokens", "request", "request_fields"),
    *("engine_version", "choice_index", "routed_experts"),
    *("num_draft_tokens", "num_accepted_draft_tokens"),
}


def unmodelled(row: JsonObject, engine: Conventions) -> Iterator[str]:
    """Yield the name of each field that may have changed the output in a way that we cannot follow.

    A column beside the request is the user's own, unless it has the name of a known feature.
    """
    requested = row.get("request_fields", ())
    for name, value in row.items():
        if name in _FEATURES:
            matters = value not in _FEATURES[name]
        elif name in _PROMPT_FEATURES:
            matters = value not in _PROMPT_FEATURES[name] and "prompt_token_ids" not in row
        else:
            matters = name in requested and not _is_known(name)
        if matters and value is not None:
            yield name
    # llama.cpp holds every tool call to a grammar of its own.
    if engine.name == "llama.cpp" and row.get("tools") and row.get("tool_choice") != "none":
        yield "tools"


def asks_for(constraint: str, row: JsonObject) -> bool:
    return row.get(constraint) is not None and row[constraint] not in CONSTRAINTS[constraint]


def unread_columns(row: JsonObject) -> Collection[str]:
    """The names in a row that mean nothing to us, and that are not of its request."""
    if row.get("is_reply"):
        return []
    known = {*_OF_A_ROW, *_FEATURES, *_PROMPT_FEATURES, *row.get("request_fields", ())}
    return [str(name) for name in row if name not in known and not _is_known(name)]


def _is_known(name: object) -> bool:
    is_listed = name in _MODELLED or name in CONSTRAINTS or name in _HARMLESS
    return is_listed or str(name).startswith(_HARMLESS_PREFIXES)


_WHOLE_CONTEXT = 2**31
_SGLANG_FIELDS = {"json_schema": "guided_json", "regex": "guided_regex"}


class Parameters(NamedTuple):
    params: SamplingParams
    temperature_source: Source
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
    sources: dict[Source, Mapping[str, Any]] = {
        Source.DEFAULT: {"temperature": 1.0, "max_tokens": None, **engine.defaults},
        Source.GENERATION_CONFIG: {
            name: configured[name] for name in engine.from_generation_config if name in configured
        },
        Source.FLAGS: flags,
        Source.ROW: stated,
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
    filters_stated = {"top_k", "top_p", *engine.defaults.keys() & {"min_p"}} <= {*flags, *stated}
    return Parameters(params, temperature_source, filters_stated, rules, unmodelled)


def seed_of(row: JsonObject, engine: Conventions) -> int | None:
    """A `seed` that is no integer is a label. Engines write "no seed" as -1, in 32 bits or more."""
    seed = row.get("sampling_seed", row.get("seed"))
    none = -1, 2**32 - 1 if engine.name == "llama.cpp" else -1
    is_seed = isinstance(seed, Integral) and not isinstance(seed, bool) and seed not in none
    return int(seed) if is_seed else None  # type: ignore[arg-type]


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
