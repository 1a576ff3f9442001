"""Sorts the fields of a saved request: those that we model, harmless ones, and all the others.

A field that is not known to be harmless may have changed the output, which then cannot be judged.
"""

from collections.abc import Collection, Iterator
from typing import Any

from mtp_jax.oracle.conventions import Conventions
from mtp_jax.sampling.params import Role, parameter_names
from mtp_jax.utils.json_fields import JsonObject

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
    *("repeat_last_n", "do_sample", "sampling_params", "extra_body"),
    *("prompt", "prompt_token_ids", "input_ids", "text", "messages", "tools"),
    *("add_generation_prompt", "chat_template_kwargs"),
}
_HARMLESS = {
    # Who is asking, and how the request is scheduled or cached.
    *("model", "user", "metadata", "store", "service_tier", "priority", "request_id", "rid"),
    *("cache_salt", "extra_key", "prompt_cache_key", "cache_prompt", "n_cache_reuse", "id_slot"),
    *("custom_labels", "timeout", "extra_headers", "use_cache", "pad_token_id", "backend_sampling"),
    # Which random numbers are used, and how drafts are made.
    *("n", "n_cmpl", "num_return_sequences", "seed", "sampling_seed", "trace"),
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
    "add_special_tokens": (True, False),  # Qwen's tokenizers add none.
}
_OF_A_ROW = {
    *("id", "custom_id", "token_ids", "finish_reason", "error", "engine", "attention_mask"),
    *("prompt_tokens", "completion_tokens", "cached_tokens", "request", "request_fields"),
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
