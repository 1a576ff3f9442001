"""The engine's options, checked before anything is loaded. They are described in docs/usage.md."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mtp_jax.config import ModelConfig
from mtp_jax.drafters.auto import AUTO, Drafts, choices
from mtp_jax.drafters.drafting import HEAD, Drafting
from mtp_jax.drafters.interface import Drafter
from mtp_jax.drafters.ngram import NgramDrafter
from mtp_jax.errors import (
    InputError,
    located,
    require_bool,
    require_choice,
    require_int,
    require_real,
)
from mtp_jax.limits import MAX_DRAFTS

MAX_SEQUENCES = 4096
MESH_SIZES = (1, 2, 4, 8)
_SHORTLIST = 32768
_METHODS = ("mtp", "qwen3_next_mtp", "qwen3_5_mtp", "ngram")
_NGRAM_KEYS = {"prompt_lookup_max", "prompt_lookup_min", "window"}
_DTYPE_NAMES = {
    "bfloat16": "bfloat16",
    "auto": "bfloat16",
    "float32": "float32",
    "float": "float32",
}


@dataclass
class Options:
    model: str | os.PathLike[str] | None = None
    dtype: str = "bfloat16"
    num_speculative_tokens: Drafts | None = None
    speculative_config: Mapping[str, Any] | None = None
    max_num_seqs: int = 16
    max_num_batched_tokens: int | None = None
    max_model_len: int | None = None
    gpu_memory_utilization: float = 0.9
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool | None = None
    prefix_cache_memory_bytes: int | None = None
    tensor_parallel_size: int = 1
    logprobs_mode: str = "raw_logprobs"
    kernels: str = "auto"
    load_format: str = "auto"
    hf_overrides: Mapping[str, Any] | None = None
    drafter: Drafter | None = None

    def __post_init__(self) -> None:
        self.dtype = _DTYPE_NAMES[require_choice("dtype", self.dtype, _DTYPE_NAMES)]
        require_choice("logprobs_mode", self.logprobs_mode, ("raw_logprobs", "processed_logprobs"))
        require_choice("kernels", self.kernels, ("auto", "xla", "pallas"))
        require_choice("load_format", self.load_format, ("auto", "safetensors", "dummy"))
        require_real("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        self.max_num_seqs = require_int("max_num_seqs", self.max_num_seqs, 1, MAX_SEQUENCES)
        for name in ("speculative_config", "hf_overrides"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise InputError(f"{name} must be a dict, not {getattr(self, name)!r:.60}")
        if not isinstance(self.drafter, Drafter | None):
            raise InputError(f"drafter must be an instance of Drafter, not {self.drafter!r:.60}")
        self._drafter = self.drafter
        self._shortlist: int | None = None
        if self.speculative_config is not None:
            self._drafter = self._drafter_in(self.speculative_config)
            self.num_speculative_tokens = self._drafts_in(self.speculative_config)
        if self.num_speculative_tokens not in (None, AUTO):
            name = 'num_speculative_tokens, unless it is "auto",'
            given = self.num_speculative_tokens
            self.num_speculative_tokens = require_int(name, given, 0, MAX_DRAFTS)
        for name, bounds in {
            "max_num_batched_tokens": (1, 2**20),
            "max_model_len": (2, 2**30),
            "num_gpu_blocks_override": (1, 2**24),
            "prefix_cache_memory_bytes": (1, 2**50),
        }.items():
            if getattr(self, name) is not None:
                setattr(self, name, require_int(name, getattr(self, name), *bounds))
        caching = self.enable_prefix_caching
        self.enable_prefix_caching = caching is None or (
            caching != 0 and require_bool("enable_prefix_caching", caching)
        )
        self.tensor_parallel_size = require_int(
            "tensor_parallel_size", self.tensor_parallel_size, 1
        )
        if self.tensor_parallel_size not in MESH_SIZES:
            raise InputError(
                f"tensor_parallel_size must be 1, 2, 4 or 8, not {self.tensor_parallel_size}"
            )

    @property
    def drafts(self) -> Drafts:
        """Drafts per step, if there is a head or another drafter."""
        return AUTO if self.num_speculative_tokens is None else self.num_speculative_tokens

    @property
    def fixed_drafts(self) -> int | None:
        """The number that was asked for, if one was."""
        given = self.num_speculative_tokens
        return given if isinstance(given, int) else None

    @property
    def most_drafts(self) -> int:
        return max(choices(self.drafts))

    @property
    def needs_head(self) -> bool | None:
        """Whether the MTP head must draft; None if it is to where there is one."""
        if self.drafts == 0 or not Drafting.of(self._drafter).is_head:
            return False
        return True if self._drafter or self.fixed_drafts else None

    def drafting(self, config: ModelConfig) -> Drafting:
        """A shortlist is the default where it would halve what each device reads."""
        if self._drafter or not config.has_head:
            return Drafting.of(self._drafter)
        share = config.vocab_size // self.tensor_parallel_size
        size = (
            _SHORTLIST * (share >= 2 * _SHORTLIST) if self._shortlist is None else self._shortlist
        )
        return Drafting.shortlist(size) if 0 < size < config.vocab_size else HEAD

    def _drafter_in(self, config: Mapping[str, Any]) -> Drafter | None:
        if self.drafter and "method" in config:
            raise InputError("give either a drafter or speculative_config's method")
        method = require_choice(
            "speculative_config's method", config.get("method", "mtp"), _METHODS
        )
        own = {key: x for key, x in config.items() if key in _NGRAM_KEYS and method == "ngram"}
        known = {"method", "num_speculative_tokens", *own}
        if method != "ngram" and not self.drafter and "draft_vocab_size" in config:
            self._shortlist = require_int("draft_vocab_size", config["draft_vocab_size"], 0)
            known.add("draft_vocab_size")
        if unknown := set(config) - known:
            raise InputError(
                f"speculative_config does not take {', '.join(sorted(map(str, unknown)))}"
            )
        with located("speculative_config"):
            return NgramDrafter(**own) if method == "ngram" else self.drafter

    def _drafts_in(self, config: Mapping[str, Any]) -> Any:
        given = self.num_speculative_tokens
        drafts = config.get("num_speculative_tokens", 1 if given is None else given)
        if given not in (None, drafts):
            raise InputError(
                f"num_speculative_tokens is {given}, but {drafts!r} in speculative_config"
            )
        return drafts
