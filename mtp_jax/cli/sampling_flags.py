"""Sampling parameters as flags."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from mtp_jax.cli.flags import Command, with_flags

_FLAGS: dict[str, tuple[Any, str]] = {
    "n": (int, "Samples of each prompt."),
    "max_tokens": (int, "The longest answer."),
    "min_tokens": (int, "The shortest answer."),
    "temperature": (float, "0 is greedy."),
    "top_k": (int, "Keep so many of the likeliest tokens."),
    "top_p": (float, "Keep the likeliest tokens that hold this mass."),
    "min_p": (float, "Keep tokens this likely, beside the likeliest."),
    "presence_penalty": (float, "On tokens of the answer so far."),
    "frequency_penalty": (float, "The same, for each time."),
    "repetition_penalty": (float, "On tokens of the prompt too."),
    "stop": (list[str], "End at this text; repeatable."),
    "ignore_eos": (bool, "Go on past an end token."),
    "logprobs": (int, "Report each token's, and those of so many of the likeliest."),
    "prompt_logprobs": (int, "The same for the prompt."),
}
_USUAL = [name for name in _FLAGS if name not in ("n", "logprobs", "prompt_logprobs")]


def with_sampling_flags(
    *more: str, panel: str = "Sampling (defaults come from the checkpoint's generation config)"
) -> Callable[[Command], Command]:
    """Add the usual flags and `more` to a command, whose argument `sampling` gets those given."""
    flags = {
        name: Annotated[
            kind | None,
            typer.Option(f"--{name.replace('_', '-')}", help=purpose, rich_help_panel=panel),
        ]
        for name, (kind, purpose) in _FLAGS.items()
        if name in (*_USUAL, *more)
    }
    return lambda command: with_flags(command, "sampling", flags)
