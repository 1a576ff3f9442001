"""Reading a `vllm serve` command line as one of ours."""

from mtp_jax.errors import require_choice

# These change how vLLM works and not what it answers, or they ask for what is always so here.
_IDLE_SWITCHES = {
    *("async-scheduling", "disable-custom-all-reduce", "disable-log-requests", "disable-log-stats"),
    *("enable-auto-tool-choice", "enable-chunked-prefill", "enable-expert-parallel"),
    *("enable-prompt-tokens-details", "enforce-eager", "language-model-only", "trust-remote-code"),
}
_IDLE_SETTINGS = {
    *("attention-backend", "block-size", "compilation-config", "distributed-executor-backend"),
    *("limit-mm-per-prompt", "mamba-cache-mode", "max-cudagraph-capture-size", "seed"),
    *("mm-encoder-tp-mode", "mm-processor-cache-type", "swap-space", "uvicorn-log-level"),
}
_IDLE_CHOICES = {
    "data-parallel-size": ("1",),
    "generation-config": ("auto",),
    "kv-cache-dtype": ("auto",),
    "pipeline-parallel-size": ("1",),
    "reasoning-parser": ("qwen3", "deepseek_r1"),
    "tokenizer-mode": ("auto", "hf"),
    "tool-call-parser": ("hermes", "qwen", "qwen25", "qwen3_coder", "qwen3_xml"),
}
_LISTS = "served-model-name", "api-key"
_WITH_A_VALUE = {*_IDLE_SETTINGS, *_IDLE_CHOICES, *_LISTS, "max-model-len"}


def from_vllm(arguments: list[str]) -> list[str]:
    """vLLM takes underscores for hyphens, and several values after one flag."""
    kept = []
    rest = arguments[::-1]
    # Otherwise a word after such a flag's first value is the model.
    model_named = any(
        x.partition("=")[0] == "--model" or (at == 0 and not x.startswith("-"))
        for at, x in enumerate(arguments)
    )
    while rest:
        if not (argument := rest.pop()).startswith("--"):
            kept.append(argument)
            continue
        flag, equals, value = argument.partition("=")
        name = flag[2:].replace("_", "-")
        if name in _WITH_A_VALUE and not equals and rest:
            equals = "="
            value = rest.pop()
        if name in _IDLE_CHOICES:
            require_choice(flag, value, _IDLE_CHOICES[name])
        elif not _is_idle(name, value):
            kept.append(f"--{name}{equals}{value}")
            while name in _LISTS and model_named and rest and not rest[-1].startswith("-"):
                kept.append(f"--{name}={rest.pop()}")
    return kept


def _is_idle(name: str, value: str) -> bool:
    automatic = name == "max-model-len" and value in ("auto", "-1")
    return automatic or name in _IDLE_SETTINGS or name.removeprefix("no-") in _IDLE_SWITCHES
