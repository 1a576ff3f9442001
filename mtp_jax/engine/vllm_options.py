"""vLLM's options that have no effect here. `LLM` takes them as arguments, and `serve` as flags.

Each one changes how vLLM works but not what it answers, or asks for something that is always so.
"""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from mtp_jax.errors import InputError

SWITCHES = {
    "async_scheduling",
    "disable_custom_all_reduce",
    "disable_log_requests",
    "disable_log_stats",
    "enable_auto_tool_choice",
    "enable_chunked_prefill",
    "enable_expert_parallel",
    "enable_prompt_tokens_details",
    "enable_sleep_mode",
    "enable_tokenizer_info_endpoint",
    "enforce_eager",
    "language_model_only",
    "trust_remote_code",
    "use_tqdm_on_load",
}
WITH_ANY_VALUE = {
    "allowed_local_media_path",
    "allowed_media_domains",
    "attention_backend",
    "attention_config",
    "block_size",
    "compilation_config",
    "distributed_executor_backend",
    "guided_decoding_backend",
    "limit_mm_per_prompt",
    "mamba_cache_mode",
    "max_cudagraph_capture_size",
    "max_logprobs",
    "media_io_kwargs",
    "mm_encoder_tp_mode",
    "mm_processor_cache_gb",
    "mm_processor_cache_type",
    "mm_processor_kwargs",
    "moe_backend",
    "swap_space",
    "uvicorn_log_level",
}
WITH_THESE_VALUES = {
    "cpu_offload_gb": ("0", "0.0"),
    "data_parallel_size": ("1",),
    "decode_context_parallel_size": ("1",),
    "generation_config": ("auto",),
    "pipeline_parallel_size": ("1",),
    "reasoning_parser": ("qwen3", "deepseek_r1"),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf"),
    "tool_call_parser": ("hermes", "qwen", "qwen25", "qwen3_coder", "qwen3_xml"),
}
_IF_OFF = {
    # Of the class `LLM`.
    *("chat_template_config", "convert", "enable_extensible_kv_cache", "enable_lora", "hf_token"),
    *("kv_cache_memory_bytes", "logits_processors"),
    *("offload_group_size", "offload_params", "pooler_config", "profiler_config"),
    *("quantization_config", "return_sampling_mask", "skip_tokenizer_init", "spec_method"),
    *("spec_model", "spec_tokens", "structured_outputs_config", "download_dir"),
    # Of `generate` and `chat`.
    *("chat_template_content_format", "lora_request", "mm_processor_kwargs", "priority"),
    "tokenization_kwargs",
}
_IF_THE_SAME_AS = {"tokenizer": "model", "tokenizer_revision": "revision"}


def require_harmless(name: str, value: object, spelled: str) -> None:
    """Check one of `WITH_THESE_VALUES`. The error calls it `spelled`."""
    harmless = WITH_THESE_VALUES[name]
    if str(value) not in harmless:
        raise InputError(f"{spelled} can only be {' or '.join(harmless)} here, not {value!r:.60}")


def refuse_unknown(arguments: Mapping[str, Any], known: Collection[str] = ()) -> None:
    """Refuse any other argument by name, unless it is one of vLLM's that asks for nothing."""
    for name, value in arguments.items():
        is_off = name in _IF_OFF and (not value or value == "auto")
        if not (name in known or is_off):
            hints = (f"; did you mean {one}?" for one in get_close_matches(name, known, 1, 0.8))
            raise InputError(f"{name:.60} is not supported{''.join(hints)}")


def without_vllm_options(arguments: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Drop the arguments that have no effect, and refuse those that would have had one."""
    kept = {}
    for name, value in arguments.items():
        if name in WITH_THESE_VALUES:
            if value is not None:
                require_harmless(name, value, name)
        elif other := _IF_THE_SAME_AS.get(name):
            if value is not None and str(value) != str(arguments.get(other)):
                raise InputError(f"{name} must be the same as {other}, which supplies it")
        elif name not in SWITCHES | WITH_ANY_VALUE:
            kept[name] = value
    refuse_unknown(kept, known)
    return {name: value for name, value in kept.items() if name in known}
