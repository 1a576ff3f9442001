"""The tokenizer's files and the `generation_config.json` that a GGUF file's metadata stands for.

They tokenise as llama.cpp does, so unlike Qwen's own files they do not normalise Unicode.
"""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from mtp_jax.checkpoint.pre_tokenizers import (
    BYTE_LEVEL,
    QWEN2_LETTERS,
    QWEN3_5_LETTERS,
    split_into_words,
)
from mtp_jax.errors import InputError, require_choice, require_int

Metadata = Mapping[str, Any]

_SPACE = "\u2581"  # SentencePiece's.
_END_TOKENS = "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "pad": "padding", "unk": "unknown"}
_SENTENCE_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


_LLAMA3 = "llama-bpe", "llama3", "llama-v3"
PRE_TOKENIZERS: dict[str, list[Any]] = {
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), split_into_words(QWEN2_LETTERS)),
    "qwen35": split_into_words(QWEN3_5_LETTERS),
    **dict.fromkeys(_LLAMA3, split_into_words(QWEN2_LETTERS, digits="{1,3}")),
    "smollm": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL | {"use_regex": True}],
}


def has_tokenizer(metadata: Metadata) -> bool:
    return "tokenizer.ggml.tokens" in metadata


def tokenizer_json(metadata: Metadata) -> dict[str, Any]:
    kind = require_choice("tokenizer.ggml.model", _get(metadata, "model"), ("gpt2", "llama"))
    tokens = _list(metadata, "tokens", str)
    types = _list(metadata, "token_type", int, len(tokens))
    vocab = {token: at for at, token in enumerate(tokens) if types[at] != TokenType.UNUSED}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [
        {"id": at, "content": token, "special": types[at] != TokenType.USER_DEFINED, **flags}
        for token, at in vocab.items()
        if types[at] in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
    ]
    parts = _byte_level(metadata) if kind == "gpt2" else _sentence_piece(metadata, vocab)
    parts["model"] |= {"type": "BPE", "vocab": vocab}
    starts_with_bos = kind == "llama" or _get(metadata, "pre") in _LLAMA3
    return parts | {
        "version": "1.0",
        "added_tokens": added,
        "post_processor": _post_processor(metadata, starts_with_bos),
    }


def tokenizer_config(metadata: Metadata) -> dict[str, Any]:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for ours, theirs in _NAMED_TOKENS.items():
        if (token := _token_id(metadata, theirs)) is not None:
            settings[f"{ours}_token"] = _get(metadata, "tokens")[token]
    if "tokenizer.chat_template" in metadata:
        settings["chat_template"] = metadata["tokenizer.chat_template"]
    return settings


def generation_config(metadata: Metadata) -> dict[str, Any]:
    """Like llama.cpp, it knows some end tokens by their text, as a file can name only one."""
    keys = {f"general.sampling.{theirs}": ours for theirs, ours in _SAMPLING.items()}
    settings = {ours: metadata[key] for key, ours in keys.items() if key in metadata}
    if not has_tokenizer(metadata):
        return settings
    tokens = _list(metadata, "tokens", str)
    ends = [_token_id(metadata, name) for name in ("eos", "eot", "eom")]
    ends += [tokens.index(token) for token in _END_TOKENS if token in tokens]
    return settings | {"eos_token_id": sorted({end for end in ends if end is not None})}


def _byte_level(metadata: Metadata) -> dict[str, Any]:
    name = require_choice("tokenizer.ggml.pre", _get(metadata, "pre"), PRE_TOKENIZERS)
    return {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[name]},
        "decoder": BYTE_LEVEL,
        "model": {"merges": _list(metadata, "merges", str), "ignore_merges": name in _LLAMA3},
    }


def _sentence_piece(metadata: Metadata, vocab: Mapping[str, int]) -> dict[str, Any]:
    """Any two pieces merge if they spell a token, and those of the highest score do so first."""
    scores = _list(metadata, "scores", float, len(_get(metadata, "tokens")))
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(vocab, key=lambda token: -scores[vocab[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True},
    }


def _post_processor(metadata: Metadata, starts_with_bos: bool) -> dict[str, Any]:
    """What surrounds a prompt that no chat template has made."""
    around = {}
    for name, usual in ("bos", starts_with_bos), ("eos", False):
        token = _token_id(metadata, name)
        if token is not None and metadata.get(f"tokenizer.ggml.add_{name}_token", usual):
            around[name] = {"id": name, "ids": [token], "tokens": [_get(metadata, "tokens")[token]]}
    pieces = [
        {"SpecialToken" if name in around else "Sequence": {"id": name, "type_id": 0}}
        for name in ("bos", "A", "eos")
        if name in around or name == "A"
    ]
    pair = [*pieces, {"Sequence": {"id": "B", "type_id": 0}}]
    return {"type": "TemplateProcessing", "single": pieces, "pair": pair, "special_tokens": around}


def _get(metadata: Metadata, key: str) -> Any:
    return metadata.get(f"tokenizer.ggml.{key}")


def _list(metadata: Metadata, key: str, kind: type, length: int | None = None) -> list[Any]:
    values = _get(metadata, key)
    if not isinstance(values, list) or not all(isinstance(one, kind) for one in values[:1]):
        raise InputError(f"tokenizer.ggml.{key} must be a list of {kind.__name__}")
    if length not in (None, len(values)):
        raise InputError(f"tokenizer.ggml.{key} must have an entry for each token")
    return values


def _token_id(metadata: Metadata, name: str) -> int | None:
    usual = _SENTENCE_PIECE_IDS.get(name) if _get(metadata, "model") == "llama" else None
    token = metadata.get(f"tokenizer.ggml.{name}_token_id", usual)
    if token is None or token == 2**32 - 1:  # Some files store -1 for none.
        return None
    last = len(_list(metadata, "tokens", str)) - 1
    return require_int(f"tokenizer.ggml.{name}_token_id", token, 0, last)
