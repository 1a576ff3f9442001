"""The engine's options, which are checked before anything is loaded.

Each one is declared here and nowhere else: the arguments of `LLM` and the command line's flags are
derived from these fields. A field's `metavar` names the syntax in which its flag is typed (see
`cli/flags.py`), and `short_flag` gives the flag a second spelling.
"""

# ruff: noqa: RUF009  (`setting` returns a dataclass field.)

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mtp_jax.checkpoint.folder import find_folder
from mtp_jax.checkpoint.kv_scales import with_fp8_kv_cache
from mtp_jax.config import ModelConfig
from mtp_jax.drafters.auto import AUTO, Drafts
from mtp_jax.drafters.block import BlockDrafter
from mtp_jax.drafters.dflash.files import DFlashSource
from mtp_jax.drafters.drafting import HEAD, Drafting
from mtp_jax.drafters.interface import Drafter
from mtp_jax.drafters.ngram import NgramDrafter
from mtp_jax.errors import InputError, located, require_bool, require_choice, require_int
from mtp_jax.limits import MAX_BLOCK_DRAFTS, MAX_DRAFTS
from mtp_jax.quant.base import Tensors
from mtp_jax.text.chat import template_source
from mtp_jax.utils.settings import check_settings, setting

MAX_SEQUENCES = 4096
MESH_SIZES = (1, 2, 4, 8)
_DEFAULT_DRAFT_VOCAB_SIZE = 32768
_METHODS = ("mtp", "qwen3_next_mtp", "qwen3_5_mtp", "ngram", "dflash")
_NGRAM_KEYS = {"prompt_lookup_max", "prompt_lookup_min", "window"}
_DTYPE_NAMES = {
    "bfloat16": "bfloat16",
    "auto": "bfloat16",
    "float32": "float32",
    "float": "float32",
}


def _check_model(name: str, value: object) -> str | os.PathLike[str]:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise InputError(f"{name} must be a folder or a hub id, not {value!r:.60}")
    return value


def _check_revision(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{name} must be a branch, a tag or a commit, not {value!r:.60}")
    return value


def _check_text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{name} must be a str that is not empty, not {value!r:.60}")
    return value


def _check_dtype(name: str, value: object) -> str:
    return _DTYPE_NAMES[require_choice(name, value, _DTYPE_NAMES)]


def _check_kv_cache_dtype(name: str, value: object) -> str:
    return require_choice(name, value, ("auto", "fp8", "fp8_e4m3")).removesuffix("_e4m3")


def _check_drafts(name: str, value: object, most: int = MAX_BLOCK_DRAFTS) -> Drafts | None:
    if value is None:
        return None
    if isinstance(value, str) and value == AUTO:
        return AUTO
    return require_int(f'{name}, unless it is "auto",', value, 0, most)


def _check_dict(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a dict, not {value!r:.60}")
    return value


def _check_switch(name: str, value: object) -> bool:
    """A bool, though 0 is also taken as False."""
    return value != 0 and require_bool(name, value)


def _check_mesh_size(name: str, value: object) -> int:
    size = require_int(name, value, 1)
    if size not in MESH_SIZES:
        raise InputError(f"{name} must be 1, 2, 4 or 8, not {size}")
    return size


def _check_drafter(name: str, value: object) -> Drafter:
    if not isinstance(value, Drafter):
        raise InputError(f"{name} must be an instance of Drafter, not {value!r:.60}")
    return value


@dataclass
class Options:
    """The arguments of `LLM`. See docs/usage.md."""

    model: str | os.PathLike[str] | None = setting(
        None, "A checkpoint's folder, GGUF file or hub id. Default: the demo.", check=_check_model
    )
    revision: str | None = setting(
        None, "The branch, tag or commit of a hub id. Default: main.", check=_check_revision
    )
    dtype: str = setting("bfloat16", "bfloat16 (the default) or float32.", check=_check_dtype)
    kv_cache_dtype: str = setting(
        "auto", "auto, which follows dtype, or fp8.", check=_check_kv_cache_dtype
    )
    num_speculative_tokens: Drafts | None = setting(
        None,
        "Draft tokens per step: 0 to 8 (15 for a block drafter), or auto, which is the default.",
        check=_check_drafts,
        metavar="K",
    )
    speculative_config: Mapping[str, Any] | None = setting(
        None,
        'Speculation in vLLM\'s form, such as {"method": "ngram", "num_speculative_tokens": 2}.',
        check=_check_dict,
        metavar="JSON",
    )
    max_num_seqs: int = setting(
        16, "The most sequences that run at once; the rest wait.", ge=1, le=MAX_SEQUENCES
    )
    max_num_batched_tokens: int | None = setting(
        None,
        "The most prompt tokens in a step, rounded down to whole blocks of 64.",
        ge=1,
        le=2**20,
        metavar="SIZE",
    )
    max_model_len: int | None = setting(
        None,
        "The most tokens in a prompt and its output. Default: the model's context, or what fits.",
        ge=2,
        le=2**30,
        metavar="SIZE",
    )
    gpu_memory_utilization: float = setting(
        0.9, "The fraction of each GPU's memory to fill.", gt=0, le=1
    )
    num_gpu_blocks_override: int | None = setting(
        None, "The size of the KV cache, in pages of 64 tokens.", ge=1, le=2**24
    )
    enable_prefix_caching: bool | None = setting(
        None,
        "Reuse the blocks that a prompt shares with earlier ones. Default: on.",
        check=_check_switch,
    )
    prefix_cache_memory_bytes: int | None = setting(
        None,
        "The prefix cache's budget for snapshots of the recurrent state, on each device.",
        ge=1,
        le=2**50,
        metavar="SIZE",
    )
    tensor_parallel_size: int = setting(
        1,
        "The number of devices that the model is sharded over: 1 (the default), 2, 4 or 8.",
        check=_check_mesh_size,
        short_flag="-tp",
    )
    logprobs_mode: str = setting(
        "raw_logprobs",
        "raw_logprobs (the default), or processed_logprobs for those that were sampled from.",
        choices=("raw_logprobs", "processed_logprobs"),
    )
    enable_return_routed_experts: bool = setting(
        False,
        "Return the experts that each token was routed to.",
        check=_check_switch,
        has_flag=False,  # Of the commands, only `serve` can return them.
    )
    kernels: str = setting(
        "auto",
        "auto (the default), xla, which on a GPU gives up bit-identical output, or pallas.",
        choices=("auto", "xla", "pallas"),
    )
    load_format: str = setting(
        "auto",
        "dummy makes random weights from the config. auto (the default), safetensors and gguf all "
        "read whatever the model has.",
        choices=("auto", "safetensors", "gguf", "dummy"),
    )
    hf_overrides: Mapping[str, Any] | None = setting(
        None,
        "Changes to config.json, such as YaRN's rope_parameters.",
        check=_check_dict,
        metavar="JSON",
    )
    chat_template: str | None = setting(
        None,
        "A Jinja file, or its text, to use in place of the checkpoint's chat template.",
        check=template_source,
    )
    quantization: str | None = setting(
        None,
        "Refuse a checkpoint that is not quantised. Its format is always read from its tensors.",
        check=_check_text,
    )
    drafter: Drafter | None = setting(
        None,
        "A Drafter of your own, to propose the drafts. Default: the checkpoint's MTP head.",
        check=_check_drafter,
        metavar="MODULE:NAME",
    )

    def __post_init__(self) -> None:
        check_settings(self)
        if self.enable_prefix_caching is None:
            self.enable_prefix_caching = True
        self._drafter = self.drafter  # `speculative_config` may name another.
        self._draft_vocab_size: int | None = None
        self.dflash: DFlashSource | None = None
        if self.speculative_config is not None:
            self._read_drafter(self.speculative_config)
            self._read_drafts(self.speculative_config)
        if not self.drafts_blocks:
            _check_drafts("num_speculative_tokens", self.num_speculative_tokens, MAX_DRAFTS)

    @property
    def drafts_blocks(self) -> bool:
        return bool(self.dflash) or isinstance(self._drafter, BlockDrafter)

    @property
    def drafts(self) -> Drafts:
        """The number of drafts per step, provided that there is an MTP head or another drafter."""
        return AUTO if self.num_speculative_tokens is None else self.num_speculative_tokens

    @property
    def fixed_drafts(self) -> int | None:
        """The number of drafts per step, if the user fixed it."""
        given = self.num_speculative_tokens
        return given if isinstance(given, int) else None

    @property
    def needs_head(self) -> bool | None:
        """Whether the MTP head drafts. None means that it does if the checkpoint has one."""
        if self.drafts == 0 or self.dflash or not Drafting.of(self._drafter).is_head:
            return False
        return True if self._drafter or self.fixed_drafts else None

    def folder(self, *, weights: bool = True, whole: bool = False) -> Path:
        """The model's local folder. See `find_folder`."""
        return find_folder(self.model, revision=self.revision, weights=weights, whole=whole)

    def with_expected_head(self, config: ModelConfig) -> ModelConfig:
        """Complete a model's config with its MTP head, where there are no tensors to show it."""
        is_wanted = config.expects_head or bool(self.needs_head)
        return replace(config, has_head=is_wanted and not self.drafts_blocks)

    def with_kv_cache(self, config: ModelConfig, tensors: Tensors) -> ModelConfig:
        """Complete a model's config with what the cache keeps, and the scales among its tensors."""
        if self.enable_return_routed_experts:
            if not config.mixture:
                raise InputError("enable_return_routed_experts needs a model that has experts")
            config = replace(config, records_routes=True)
        return with_fp8_kv_cache(config, tensors) if self.kv_cache_dtype == "fp8" else config

    def drafting(self, config: ModelConfig) -> Drafting:
        """How drafts are made for this model.

        By default the MTP head drafts from a reduced vocabulary if that at least halves the part
        of the output layer that each device reads.
        """
        if self.dflash or self._drafter or not config.has_head:
            drafting = Drafting.of(self._drafter)
            if self.dflash:
                drafting = Drafting.dflash(self.dflash, config, self.dtype)
            drafting.require_fits(config, self.drafts)
            return drafting
        size = self._draft_vocab_size
        if size is None:
            is_large = config.vocab_size >= 2 * _DEFAULT_DRAFT_VOCAB_SIZE
            usual = _DEFAULT_DRAFT_VOCAB_SIZE if is_large else _DEFAULT_DRAFT_VOCAB_SIZE // 2
            size = usual if config.vocab_size // self.tensor_parallel_size >= 2 * usual else 0
        return Drafting.shortlist(size) if 0 < size < config.vocab_size else HEAD

    def _read_drafter(self, config: Mapping[str, Any]) -> None:
        """Take the method and its settings from vLLM's `speculative_config`."""
        if self.drafter and "method" in config:
            raise InputError("give either a drafter or speculative_config's method")
        method = config.get("method", "mtp")
        require_choice("speculative_config's method", method, _METHODS)
        known = {"method", "num_speculative_tokens"}
        if method == "ngram":
            known |= _NGRAM_KEYS
        elif method == "dflash":
            known |= {"model", "revision"}
        elif not self.drafter:
            known.add("draft_vocab_size")
        if unknown := set(config) - known:
            names = ", ".join(sorted(map(str, unknown)))
            raise InputError(f"speculative_config does not take {names}")
        if "draft_vocab_size" in config:
            self._draft_vocab_size = require_int("draft_vocab_size", config["draft_vocab_size"], 0)
        if method == "dflash":
            if config.get("model") is None and self.model is not None:
                raise InputError("speculative_config needs a model, which is the DFlash drafter")
            model, revision = config.get("model"), config.get("revision")
            self.dflash = DFlashSource(
                None if model is None else _check_model("speculative_config's model", model),
                None if revision is None else _check_revision("its revision", revision),
            )
        if method == "ngram":
            with located("speculative_config"):
                self._drafter = NgramDrafter(
                    **{key: config[key] for key in _NGRAM_KEYS & {*config}}
                )

    def _read_drafts(self, config: Mapping[str, Any]) -> None:
        """Take the number of drafts from `speculative_config`."""
        given = self.num_speculative_tokens
        default = AUTO if self.drafts_blocks else 1
        drafts = config.get("num_speculative_tokens", default if given is None else given)
        if given not in (None, drafts):
            raise InputError(
                f"num_speculative_tokens is {given}, but {drafts!r} in speculative_config"
            )
        self.num_speculative_tokens = _check_drafts("num_speculative_tokens", drafts)
