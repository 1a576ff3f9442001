"""How Qwen's and Llama 3's tokenizers split text into words, in the form of `tokenizer.json`."""

from typing import Any

BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
QWEN2_LETTERS = r"\p{L}"
QWEN3_5_LETTERS = r"\p{L}\p{M}"  # Combining marks, as in Thai and Hindi, stay with their letters.


def split_into_words(letters: str, digits: str = "") -> list[dict[str, Any]]:
    """`digits` is the quantifier for a run of digits that is one word."""
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return [split | {"invert": False}, BYTE_LEVEL]
