"""A checkpoint's conventions for text: how prompts become ids, and how an answer ends."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from mtp_jax.checkpoint.folder import has_file, read_json
from mtp_jax.config import text_settings
from mtp_jax.errors import CheckpointError, InputError, require_int
from mtp_jax.sampling.params import generation_config_defaults
from mtp_jax.text.chat import ChatTemplate, find_template, template_source
from mtp_jax.text.tokenizer import Tokenizer
from mtp_jax.text.tool_calls import FUNCTION_START

Prompt = str | Mapping[str, Any]
_QWEN_END_TOKENS = ("<|im_end|>", "<|endoftext|>")


class TextPrompt(TypedDict):
    """vLLM's name for a prompt that is given as text."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """vLLM's name for a prompt that is given as ids. Its text, if any, is only reported."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


class Frontend:
    """A checkpoint's tokenizer, chat template, end tokens and default sampling parameters.

    If the checkpoint has no `tokenizer.json`, prompts must be ids and outputs have no text.
    """

    def __init__(self, folder: Path, vocab_size: int, chat_template: str | None = None) -> None:
        """`chat_template` is the source of one that replaces the checkpoint's."""
        self._folder = folder
        self._given_template = chat_template
        self._compiled = lru_cache(8)(self._compile)
        self.vocab_size = vocab_size
        self.tokenizer = Tokenizer(folder) if has_file(folder / "tokenizer.json") else None
        generation = read_json(folder / "generation_config.json", optional=True)
        config = text_settings(read_json(folder / "config.json"))
        self.named_ends = self._named_ends(config, generation)
        """The end tokens by where they are named, since engines look in different places."""
        self.end_tokens = frozenset[int]().union(*self.named_ends.values())
        self._settings = config, generation
        self.sampling_defaults = generation_config_defaults(generation)

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        """Return the tokenizer, or raise an error which says that `purpose` needs one."""
        if self.tokenizer is None:
            raise CheckpointError(f"{self._folder} has no tokenizer.json, which {purpose} needs")
        return self.tokenizer

    @cached_property
    def template_source(self) -> str | None:
        return self._given_template or find_template(self._folder, self.need_tokenizer("a chat"))

    @cached_property
    def chat_template(self) -> ChatTemplate:
        if not self.template_source:
            raise CheckpointError(f"{self._folder} has no chat template; give it a plain prompt")
        return self._compile(self.template_source)

    @cached_property
    def _tool_template_source(self) -> str | None:
        """Some checkpoints have another template for conversations with tools."""
        tokenizer = self.need_tokenizer("a chat")
        return None if self._given_template else find_template(self._folder, tokenizer, "tool_use")

    def template(self, given: object, tools: object = None) -> ChatTemplate:
        """The template that one call has asked for, or else the usual one."""
        if given is not None:
            return self._compiled(template_source("chat_template", given))
        if tools is not None and self._tool_template_source:
            return self._compiled(self._tool_template_source)
        return self.chat_template

    def _compile(self, source: str) -> ChatTemplate:
        return ChatTemplate(source, self.need_tokenizer("a chat"))

    @cached_property
    def writes_xml_calls(self) -> bool:
        """Whether the chat template teaches `<function=...>` for tool calls, and not JSON."""
        return FUNCTION_START in (self._tool_template_source or self.template_source or "")

    @cached_property
    def pad_tokens(self) -> frozenset[int]:
        """The ids with which transformers may pad a batch."""
        ids = [settings.get("pad_token_id") for settings in self._settings]
        if self.tokenizer and (token := self.tokenizer.named_token("pad_token")):
            ids.append(self.tokenizer.token_id(token))
        return frozenset(token for token in ids if isinstance(token, int)) or self.end_tokens

    def read_prompt(self, prompt: Prompt, limit: int) -> tuple[str | None, list[int]]:
        """Return a prompt's text, if it has any, and its ids, of which there are 1 to `limit`."""
        parts = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if (
            not isinstance(parts, Mapping)
            or not parts
            or set(parts) - {"prompt", "prompt_token_ids", "cache_salt"}
        ):
            raise InputError(
                f'a prompt must be a str or {{"prompt_token_ids": [...]}}, not {prompt!r:.60}'
            )
        text = parts.get("prompt")
        if "prompt_token_ids" in parts:
            return text, self.read_ids(parts["prompt_token_ids"], limit)
        if not isinstance(text, str):
            raise InputError(f"a prompt's text must be a str, not {text!r:.60}")
        return text, self.read_ids(self.need_tokenizer("a text prompt").encode(text, limit), limit)

    def read_salt(self, prompt: Prompt) -> str | None:
        """Return a prompt's `cache_salt`. Only prompts with equal salts share cached blocks."""
        salt = None if isinstance(prompt, str) else prompt.get("cache_salt")
        if salt is not None and not (isinstance(salt, str) and salt):
            raise InputError(f"cache_salt must be a str that is not empty, not {salt!r:.60}")
        return salt

    def read_ids(self, ids: Any, limit: int) -> list[int]:
        """Check a prompt's ids as `check_ids` does, and that there are 1 to `limit` of them."""
        checked = self.check_ids(ids)
        count = len(checked)
        if not count:
            raise InputError("the prompt is empty")
        if count > limit:
            raise InputError(f"the prompt has {count} tokens, more than max_model_len={limit}")
        return checked

    def check_ids(self, ids: Any) -> list[int]:
        """Return `ids` as a list, if each of them is in the vocabulary."""
        if hasattr(ids, "__array__"):
            ids = np.asarray(ids).tolist()
        if isinstance(ids, str | bytes) or not isinstance(ids, Sequence):
            raise InputError(f"token ids must be a list of integers, not {ids!r:.60}")
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self.vocab_size:
            return list(ids)  # Checking a long prompt id by id would stall the step loop.
        return [
            require_int("a token id in this vocabulary", i, 0, self.vocab_size - 1) for i in ids
        ]

    def _named_ends(
        self, config: Mapping[str, Any], generation: Mapping[str, Any]
    ) -> dict[str, frozenset[int]]:
        """Qwen's count even if no file names them, as Qwen3.5-0.8B's config omits <|im_end|>."""
        given = {"config": config.get("eos_token_id"), "generation": generation.get("eos_token_id")}
        if tokenizer := self.tokenizer:
            eos = tokenizer.named_token("eos_token")
            usual = () if config.get("model_type") == "llama" else _QWEN_END_TOKENS
            given["tokenizer"] = tokenizer.token_id(eos) if eos else None
            given["usual"] = list(map(tokenizer.token_id, usual))
        name = f"{self._folder}: eos_token_id"

        def checked(ends: Any) -> frozenset[int]:
            listed = ends if isinstance(ends, list) else [ends]
            ids = (require_int(name, end, 0) for end in listed if end is not None)
            return frozenset(end for end in ids if end < self.vocab_size)

        return {place: checked(ends) for place, ends in given.items()}
