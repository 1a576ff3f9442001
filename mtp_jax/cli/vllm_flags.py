"""Translates the arguments of `vllm serve` into those of `mtp-jax serve`."""

from collections import deque

from mtp_jax.errors import require_choice

# These flags are accepted and ignored. Each one changes how vLLM works but not what it answers, or
# asks for something that is always so here.
_IGNORED_SWITCHES = {
    "async-scheduling",
    "disable-custom-all-reduce",
    "disable-log-requests",
    "disable-log-stats",
    "enable-auto-tool-choice",
    "enable-chunked-prefill",
    "enable-expert-parallel",
    "enable-prompt-tokens-details",
    "enforce-eager",
    "language-model-only",
    "trust-remote-code",
}
_IGNORED_WITH_ANY_VALUE = {
    "attention-backend",
    "block-size",
    "compilation-config",
    "distributed-executor-backend",
    "limit-mm-per-prompt",
    "mamba-cache-mode",
    "max-cudagraph-capture-size",
    "mm-encoder-tp-mode",
    "mm-processor-cache-type",
    "seed",
    "swap-space",
    "uvicorn-log-level",
}
_IGNORED_WITH_THESE_VALUES = {  # Any other value is refused.
    "data-parallel-size": ("1",),
    "generation-config": ("auto",),
    "pipeline-parallel-size": ("1",),
    "reasoning-parser": ("qwen3", "deepseek_r1"),
    "tokenizer-mode": ("auto", "hf"),
    "tool-call-parser": ("hermes", "qwen", "qwen25", "qwen3_coder", "qwen3_xml"),
}
_WITH_SEVERAL_VALUES = {"served-model-name", "api-key"}
_WITH_A_VALUE = {
    *_IGNORED_WITH_ANY_VALUE,
    *_IGNORED_WITH_THESE_VALUES,
    *_WITH_SEVERAL_VALUES,
    "max-model-len",
}


def from_vllm(arguments: list[str]) -> list[str]:
    """Drop the ignored flags, and respell the rest.

    vLLM takes underscores in place of hyphens, and several values after one flag.
    """
    model_named = _names_model(arguments)
    translated = []
    rest = deque(arguments)
    while rest:
        argument = rest.popleft()
        if not argument.startswith("--"):
            translated.append(argument)
            continue
        flag, equals, value = argument.partition("=")
        name = flag.removeprefix("--").replace("_", "-")
        if name in _WITH_A_VALUE and not equals and rest:
            equals = "="
            value = rest.popleft()
        if name in _IGNORED_WITH_THESE_VALUES:
            require_choice(flag, value, _IGNORED_WITH_THESE_VALUES[name])
        elif not _is_ignored(name, value):
            translated.append(f"--{name}{equals}{value}")
            # If the model is not named elsewhere, the word after the first value is the model.
            if name in _WITH_SEVERAL_VALUES and model_named:
                while rest and not rest[0].startswith("-"):
                    translated.append(f"--{name}={rest.popleft()}")
    return translated


def _names_model(arguments: list[str]) -> bool:
    """Whether the model is the first argument, or is given with --model."""
    if arguments and not arguments[0].startswith("-"):
        return True
    return any(argument.partition("=")[0] == "--model" for argument in arguments)


def _is_ignored(name: str, value: str) -> bool:
    if name == "max-model-len":
        return value in ("auto", "-1")  # Both ask for the default.
    return name in _IGNORED_WITH_ANY_VALUE or name.removeprefix("no-") in _IGNORED_SWITCHES
