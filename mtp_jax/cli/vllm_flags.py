"""Translates the arguments of `vllm serve` into those of `mtp-jax serve`."""

import json
from collections import deque
from contextlib import suppress
from typing import Any

from mtp_jax.engine.vllm_options import (
    SWITCHES,
    WITH_ANY_VALUE,
    WITH_THESE_VALUES,
    require_harmless,
)
from mtp_jax.errors import InputError

_SHORT_FORMS = {
    "-ac": "attention_config",
    "-cc": "compilation_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}
_WITH_SEVERAL_VALUES = {"served_model_name", "api_key"}
_WITH_A_VALUE = {*WITH_ANY_VALUE, *WITH_THESE_VALUES, *_WITH_SEVERAL_VALUES, "max_model_len"}


def from_vllm(arguments: list[str]) -> list[str]:
    """Drop the flags that have no effect, and respell the rest.

    vLLM takes underscores in place of hyphens, several values after one flag, and the keys of a
    JSON flag one by one, as in `--speculative-config.method mtp`.
    """
    model_named = _names_model(arguments)
    translated = []
    objects: dict[str, dict[str, Any]] = {}
    rest = deque(arguments)
    while rest:
        argument = rest.popleft()
        dotted, equals, value = argument.partition("=")
        flag, *keys = dotted.split(".")
        if not (flag.startswith("--") or flag in _SHORT_FORMS):
            translated.append(argument)
            continue
        name = _SHORT_FORMS.get(flag) or flag.removeprefix("--").replace("-", "_")
        if (keys or name in _WITH_A_VALUE) and not equals and rest:
            equals = "="
            value = rest.popleft()
        if name in WITH_THESE_VALUES:
            require_harmless(name, value, flag)
        elif _is_ignored(name, value):
            continue
        elif keys:
            _set_key(objects.setdefault(name, {}), keys, value, dotted)
        else:
            translated.append(f"{_flag(name)}{equals}{value}")
            # If the model is not named elsewhere, the word after the first value is the model.
            if name in _WITH_SEVERAL_VALUES and model_named:
                while rest and not rest[0].startswith("-"):
                    translated.append(f"{_flag(name)}={rest.popleft()}")
    for name, whole in objects.items():
        if any(argument.partition("=")[0] == _flag(name) for argument in translated):
            raise InputError(f"give {_flag(name)} either as JSON or key by key")
        translated.append(f"{_flag(name)}={json.dumps(whole)}")
    return translated


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _set_key(whole: Any, keys: list[str], text: str, dotted: str) -> None:
    """A value that is not JSON is a string."""
    *path, last = keys
    for key in path:
        whole = whole.setdefault(key, {}) if isinstance(whole, dict) else None
    if not isinstance(whole, dict) or last in whole:
        raise InputError(f"{dotted:.80} is given twice")
    whole[last] = text
    with suppress(ValueError, RecursionError):
        whole[last] = json.loads(text)


def _names_model(arguments: list[str]) -> bool:
    """Whether the model is the first argument, or is given with --model."""
    if arguments and not arguments[0].startswith("-"):
        return True
    return any(argument.partition("=")[0] == "--model" for argument in arguments)


def _is_ignored(name: str, value: str) -> bool:
    if name == "max_model_len":
        return value in ("auto", "-1")  # Both ask for the default.
    return name in WITH_ANY_VALUE or name.removeprefix("no_") in SWITCHES
