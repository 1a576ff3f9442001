"""transformers' classes for Qwen's tokenizers, which take only the vocabulary from the file.

Some tools save a tokenizer with another model's pattern. transformers and vLLM never notice, since
those classes build their own, and so we build the same.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mtp_jax.checkpoint.folder import read_json
from mtp_jax.checkpoint.gguf.names import is_gguf
from mtp_jax.checkpoint.pre_tokenizers import (
    BYTE_LEVEL,
    QWEN2_LETTERS,
    QWEN3_5_LETTERS,
    split_into_words,
)

_QWEN2, _QWEN3_5 = "Qwen2Tokenizer", "Qwen3_5Tokenizer"
_LETTERS = {_QWEN2: QWEN2_LETTERS, _QWEN3_5: QWEN3_5_LETTERS}
# By model type: the class whatever the checkpoint names, and the class if it names none.
_ALWAYS = dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), _QWEN3_5)
_USUALLY = {"qwen3": _QWEN2, "qwen3_next": _QWEN2, "qwen3_5_text": _QWEN3_5}


def as_transformers_builds(source: str, folder: Path, settings: Mapping[str, Any]) -> str:
    """The text of `tokenizer.json` with the parts that its class replaces."""
    config = read_json(folder / "config.json", optional=True)
    model_type = str(config.get("model_type"))
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    chosen = _ALWAYS.get(model_type) or named or _USUALLY.get(model_type)
    letters = _LETTERS.get(str(chosen).removesuffix("Fast"))
    if letters is None or is_gguf(folder):
        return source
    try:
        whole = json.loads(source)
        model = {"type": "BPE", **{key: whole["model"][key] for key in ("vocab", "merges")}}
    except (ValueError, RecursionError, TypeError, KeyError):
        return source  # The library says what is wrong with it.
    split, to_bytes = split_into_words(letters)
    to_bytes = to_bytes | {"add_prefix_space": bool(settings.get("add_prefix_space"))}
    built = {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, to_bytes]},
        "model": model,
        "decoder": BYTE_LEVEL,
    }
    return json.dumps(whole | built)
