"""A checkpoint's tokenizer, for versions of the `tokenizers` library before and after 1.0."""

import codecs
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import tokenizers

from mtp_jax.checkpoint.folder import read_json, read_text
from mtp_jax.errors import CheckpointError, InputError
from mtp_jax.text.tokenizer_classes import as_transformers_builds

_PARTIAL = "\ufffd"  # What the bytes of an unfinished character decode to.
T = TypeVar("T")

_LONG = 4096
_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# A byte-level vocabulary spells each unprintable byte as a character from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)}
# `ReplyParser` reads these in an output's text, so they are never left out of it.
_PARSED_TAGS = {"<think>", "</think>", "<tool_call>", "</tool_call>"}


class ByToken(dict[int, T]):
    """Something about each token by itself, which is worked out when it is first looked up."""

    def __init__(self, compute: Callable[[int], T]) -> None:
        self._compute = compute

    def __missing__(self, token: int) -> T:
        return self.setdefault(token, self._compute(token))


class ByteDetokenizer:
    """For a byte-level vocabulary, such as Qwen's.

    Like the library's stream, it holds text back until a token ends with a valid character. Unlike
    that, it does not decode what it holds again for every token.
    """

    def __init__(self, token_bytes: ByToken[bytes]) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held: list[str] = []

    def extend(self, tokens: Sequence[int]) -> str:
        data = b"".join(map(self._token_bytes.__getitem__, tokens))
        if data.isascii() and not self._held:
            return data.decode()
        released: list[str] = []
        for token in tokens:
            piece = self._decoder.decode(self._token_bytes[token])
            self._held.append(piece)
            if piece and piece[-1] != _PARTIAL and not self._decoder.getstate()[0]:
                released += self._held
                self._held.clear()
        return "".join(released)

    def rest(self) -> str:
        """What has been held back, with an unfinished character as U+FFFD."""
        return "".join(self._held) + self._decoder.decode(b"", final=True)


class LibraryDetokenizer:
    """For any other vocabulary. `step` gives a token's text, or None within a character."""

    def __init__(
        self, step: Callable[[int], str | None], decode: Callable[[Sequence[int]], str]
    ) -> None:
        self._step = step
        self._decode = decode
        self._ids: list[int] = []
        self._length = 0

    def extend(self, tokens: Sequence[int]) -> str:
        text = "".join(self._step(token) or "" for token in tokens)
        self._ids += tokens
        self._length += len(text)
        return text

    def rest(self) -> str:
        return self._decode(self._ids)[self._length :]


Detokenizer = ByteDetokenizer | LibraryDetokenizer


class Tokenizer:
    """Encodes and decodes text. Unknown ids, such as a vocabulary's padding, decode as nothing."""

    def __init__(self, folder: Path) -> None:
        self.settings = read_json(folder / "tokenizer_config.json", optional=True)
        source = read_text(folder / "tokenizer.json")
        self._source = as_transformers_builds(source, folder, self.settings)
        self._extra_tokens = _added_tokens(folder, self.settings)
        try:
            parsed = _parse(self._source, self._extra_tokens)
        except Exception as error:  # The library raises the bare class.
            raise CheckpointError(
                f"{folder}: tokenizer.json, or tokenizer_config.json's added tokens: {error}"
            ) from error
        is_byte_level = isinstance(parsed.decoder, tokenizers.decoders.ByteLevel)
        self._parsed = _without_padding(parsed)
        added = getattr(self._parsed, "added_tokens", None)
        added = self._parsed.get_added_tokens_decoder() if added is None else added
        self.special_tokens: list[str] = [one.content for one in added.values() if one.special]
        if _PARSED_TAGS.intersection(self.special_tokens):
            plain = _with_plain_tags(self._source, self._extra_tokens)
            self._parsed = _without_padding(_parse(*plain))
        self._bytes = {
            skip: ByToken(partial(_token_bytes, self._parsed, skip_special=skip))
            for skip in (False, True)
            if is_byte_level
        }

    def as_json(self) -> str:
        """`tokenizer.json`, with the tokens that only `tokenizer_config.json` lists."""
        whole = json.loads(self._source)
        listed = whole["added_tokens"] = whole.get("added_tokens") or []
        known = {token["content"] for token in listed}
        for token in self._extra_tokens:
            if token["content"] not in known:
                flags = {flag: bool(token.get(flag)) for flag in _ADDED_TOKEN_FLAGS}
                listed.append({"id": self.token_id(token["content"]), **token, **flags})
        return json.dumps(whole | {"padding": None, "truncation": None})

    def named_tokens(self) -> dict[str, str]:
        """Every token that `tokenizer_config.json` gives a name, such as `eos_token`."""
        names = [name for name in self._named if name.endswith("_token")]
        return {name: token for name in names if (token := self.named_token(name))}

    @property
    def _named(self) -> dict[str, Any]:
        more = self.settings.get("extra_special_tokens")
        return self.settings | (more if isinstance(more, dict) else {})

    def named_token(self, name: str) -> str | None:
        token = self._named.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        if not isinstance(token, str):
            return None
        if re.search("[\ud800-\udfff]", token):
            raise CheckpointError(f"tokenizer_config.json's {name} has a lone surrogate")
        return token

    def token_id(self, token: str) -> int | None:
        return self._parsed.token_to_id(token)

    def encode(
        self, text: str, limit: int, name: str = "max_model_len", *, templated: bool = False
    ) -> list[int]:
        """Return the ids of `text`. Special tokens are added unless it is already `templated`.

        A text that is far longer than `limit` tokens is refused before all of it is tokenized,
        and the error calls the limit `name`. The caller checks the exact length.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the prompt has a lone surrogate at character {error.start}"
            ) from None
        size = 4 * limit + 4096
        while True:
            # Unlike `encode`, this lets other threads run meanwhile.
            ids = self._parsed.encode_batch([text[:size]], add_special_tokens=not templated)[0].ids
            if size >= len(text):
                return list(ids)
            if len(ids) > limit + 1024:  # Cutting a text can only add a few tokens at the cut.
                raise InputError(f"the prompt has more tokens than {name}={limit}")
            size *= 2

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        if len(ids) > _LONG:  # Unlike `decode`, this lets other threads run meanwhile.
            return self._parsed.decode_batch([ids], skip_special_tokens=skip_special)[0]
        return self._parsed.decode(ids, skip_special_tokens=skip_special)

    @cached_property
    def token_texts(self) -> ByToken[str]:
        """Each token decoded by itself."""
        parsed = self._parsed
        return ByToken(lambda token: parsed.decode([token], skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """A token's UTF-8. In a byte-level vocabulary it is exact even for part of a character."""
        return _token_bytes(self._parsed, token, skip_special=False)

    def detokenizer(self, *, skip_special: bool) -> Detokenizer:
        """A new incremental decoder, for one sequence."""
        if self._bytes:
            return ByteDetokenizer(self._bytes[skip_special])
        if hasattr(self._parsed, "decode_stream"):
            step = self._parsed.decode_stream(skip_special_tokens=skip_special).step
        else:
            decoders: Any = tokenizers.decoders
            stream = decoders.DecodeStream(skip_special_tokens=skip_special)
            step = partial(stream.step, self._parsed)
        return LibraryDetokenizer(step, partial(self.decode, skip_special=skip_special))


def _token_bytes(parsed: Any, token: int, *, skip_special: bool) -> bytes:
    text = parsed.decode([token], skip_special_tokens=skip_special)
    spelled = parsed.id_to_token(token) if "\ufffd" in text else None
    if spelled and set(spelled) <= _BYTE_OF.keys():
        return bytes(_BYTE_OF[character] for character in spelled)
    return text.encode()


def _with_plain_tags(source: str, tokens: list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """The two files' added tokens, with none of `_PARSED_TAGS` marked as special."""

    def plain(listed: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [x | {"special": False} if x["content"] in _PARSED_TAGS else x for x in listed]

    whole = json.loads(source)
    whole["added_tokens"] = plain(whole.get("added_tokens") or [])
    return json.dumps(whole), plain(tokens)


def _added_tokens(folder: Path, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The tokens in `tokenizer_config.json`, by id. Qwen3.5 lists some of its own only there."""
    added = settings.get("added_tokens_decoder") or {}
    fault = f"{folder}: tokenizer_config.json's added tokens must map ids to objects with a content"
    if not isinstance(added, dict):
        raise CheckpointError(fault)
    for key, token in added.items():
        if not (re.fullmatch(r"\d{1,18}", key) and isinstance(token, dict) and "content" in token):
            raise CheckpointError(fault)
    return [added[key] for key in sorted(added, key=int)]


def _parse(source: str, added_tokens: list[dict[str, Any]]) -> Any:
    parsed: Any = tokenizers.Tokenizer.from_str(source)
    for token in added_tokens:
        flags = {flag: token[flag] for flag in _ADDED_TOKEN_FLAGS if flag in token}
        parsed.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
    return parsed


def _without_padding(parsed: Any) -> Any:
    """Turn off padding and truncation, with the API of tokenizers 1.0 or with the older one."""
    if hasattr(parsed, "compile"):
        parsed.padding = None
        parsed.truncation = None
        return parsed.compile()
    parsed.no_padding()
    parsed.no_truncation()
    return parsed
