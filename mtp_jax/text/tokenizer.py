"""A checkpoint's tokenizer, on either side of the API change in `tokenizers` 1.0."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from mtp_jax.checkpoint.folder import read_json, read_text
from mtp_jax.errors import CheckpointError, InputError

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# A byte-level vocabulary spells each byte that would not show as a character from U+0100 on.
_UNSEEN = [*range(33), *range(127, 161), 173]
_BYTES = {chr(256 + _UNSEEN.index(byte) if byte in _UNSEEN else byte): byte for byte in range(256)}


class Tokenizer:
    """Ids that it does not know, such as the padding rows of the vocabulary, decode as nothing."""

    def __init__(self, folder: Path) -> None:
        self.settings = read_json(folder / "tokenizer_config.json", optional=True)
        source = read_text(folder / "tokenizer.json")
        try:
            self._backend = _build(source, self.settings.get("added_tokens_decoder") or {})
        except Exception as error:  # The library raises the bare class.
            raise CheckpointError(
                f"{folder}: tokenizer.json, or tokenizer_config.json's added tokens: {error}"
            ) from error
        added = getattr(self._backend, "added_tokens", None)
        added = self._backend.get_added_tokens_decoder() if added is None else added
        self.special_tokens: list[str] = [one.content for one in added.values() if one.special]

    def named_token(self, name: str) -> str | None:
        """The token that `tokenizer_config.json` gives as, for example, `eos_token`."""
        token = self.settings.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else None

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def encode(
        self, text: str, limit: int, name: str = "max_model_len", *, templated: bool = False
    ) -> list[int]:
        """The ids of `text`. One far over `limit` tokens is refused before it is all read."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the prompt has a lone surrogate at character {error.start}"
            ) from None
        size = 4 * limit + 4096
        while True:
            # Unlike `encode`, this lets other threads run meanwhile.
            ids = self._backend.encode_batch([text[:size]], add_special_tokens=not templated)[0].ids
            if size >= len(text):
                return list(ids)
            if len(ids) > limit + 1024:  # Cutting a text can only add a few tokens at the cut.
                raise InputError(f"the prompt has more tokens than {name}={limit}")
            size *= 2

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        return self._backend.decode(ids, skip_special_tokens=skip_special)

    def token_bytes(self, token: int) -> bytes:
        """Exact even for part of a character, if the vocabulary is byte-level, as Qwen's are."""
        text = self.decode([token])
        spelled = self._backend.id_to_token(token) if "\ufffd" in text else None
        if spelled and set(spelled) <= _BYTES.keys():
            return bytes(map(_BYTES.__getitem__, spelled))
        return text.encode()

    def stream(self, *, skip_special: bool) -> Callable[[int], str | None]:
        """A function from each next id to the text it adds, or None within a character."""
        if hasattr(self._backend, "decode_stream"):
            return self._backend.decode_stream(skip_special_tokens=skip_special).step
        decoders: Any = tokenizers.decoders
        return partial(decoders.DecodeStream(skip_special_tokens=skip_special).step, self._backend)


def _build(source: str, added: dict[str, dict[str, Any]]) -> Any:
    backend: Any = tokenizers.Tokenizer.from_str(source)
    # Qwen3.5 lists some of its tokens only in tokenizer_config.json.
    for _, token in sorted(added.items(), key=lambda entry: int(entry[0])):
        flags = {flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token}
        backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
    if hasattr(backend, "compile"):
        backend.padding = backend.truncation = None
        return backend.compile()
    backend.no_padding()
    backend.no_truncation()
    return backend
