"""What each engine does with a request, where engines differ. docs/engines.md has the table.

These were read from the source of vLLM 0.36.0, SGLang 1.0.1, llama.cpp f5e6915 and transformers 5.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mtp_jax.text.frontend import Frontend

_FILTERS_AND_REPETITION = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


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
