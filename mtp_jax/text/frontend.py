"""A checkpoint's conventions for text: how prompts become ids, and how an answer ends."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mtp_jax.checkpoint.folder import read_json
from mtp_jax.config import text_settings
from mtp_jax.errors import CheckpointError, InputError, require_int
from mtp_jax.sampling.params import generation_config_defaults
from mtp_jax.text.chat import ChatTemplate, find_template
from mtp_jax.text.tokenizer import Tokenizer

Prompt = str | Mapping[str, Any]
_END_TOKENS = ("<|im_end|>", "<|endoftext|>")


class Frontend:
    """Without a `tokenizer.json`, prompts must be ids and outputs have no text."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self.vocab_size = vocab_size
        self.tokenizer = Tokenizer(folder) if (folder / "tokenizer.json").exists() else None
        generation = read_json(folder / "generation_config.json", optional=True)
        self.end_tokens = self._end_tokens(
            text_settings(read_json(folder / "config.json")), generation
        )
        self.sampling_defaults = generation_config_defaults(generation)

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise CheckpointError(f"{self._folder} has no tokenizer.json, which {purpose} needs")
        return self.tokenizer

    @cached_property
    def chat_template(self) -> ChatTemplate:
        tokenizer = self.need_tokenizer("a chat")
        if not (source := find_template(self._folder, tokenizer)):
            raise CheckpointError(f"{self._folder} has no chat template; give it a plain prompt")
        return ChatTemplate(source, tokenizer)

    def read_prompt(self, prompt: Prompt, limit: int) -> tuple[str | None, list[int]]:
        """A prompt's text, if it has any, and its ids: from 1 to `limit` of them."""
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
        salt = None if isinstance(prompt, str) else prompt.get("cache_salt")
        if salt is not None and not (isinstance(salt, str) and salt):
            raise InputError(f"cache_salt must be a str that is not empty, not {salt!r:.60}")
        return salt

    def read_ids(self, ids: Any, limit: int) -> list[int]:
        if not (checked := self.check_ids(ids)):
            raise InputError("the prompt is empty")
        if (count := len(checked)) > limit:
            raise InputError(f"the prompt has {count} tokens, more than max_model_len={limit}")
        return checked

    def check_ids(self, ids: Any) -> list[int]:
        if hasattr(ids, "__array__"):
            ids = np.asarray(ids).tolist()
        if isinstance(ids, str | bytes) or not isinstance(ids, Sequence):
            raise InputError(f"token ids must be a list of integers, not {ids!r:.60}")
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self.vocab_size:
            return list(ids)  # Checking a long prompt id by id would stall the step loop.
        return [
            require_int("a token id in this vocabulary", i, 0, self.vocab_size - 1) for i in ids
        ]

    def _end_tokens(self, *settings: Mapping[str, Any]) -> frozenset[int]:
        """Every end token that any file names: Qwen3.5-0.8B's config omits that of a turn."""
        ends: list[Any] = []
        for given in (one.get("eos_token_id") for one in settings):
            ends += given if isinstance(given, list) else [given]
        if tokenizer := self.tokenizer:
            spelled = filter(None, (tokenizer.named_token("eos_token"), *_END_TOKENS))
            ends += map(tokenizer.token_id, spelled)
        name = f"{self._folder}: eos_token_id"
        checked = (require_int(name, end, 0) for end in ends if end is not None)
        return frozenset(end for end in checked if end < self.vocab_size)
