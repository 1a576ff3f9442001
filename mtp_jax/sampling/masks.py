"""Sets of tokens as bits. Token t is bit t % 32 of word t // 32, as in llguidance."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, UInt32

Mask = UInt32[np.ndarray, " words"]


def mask_words(vocab: int) -> int:
    return -(-vocab // 32)


def mask_of(tokens: Iterable[int], vocab: int) -> Mask:
    mask = np.zeros(mask_words(vocab), np.uint32)
    ids = np.fromiter(tokens, np.uint32)
    np.bitwise_or.at(mask, ids // 32, np.uint32(1) << ids % 32)
    return mask


def holds(mask: Mask, token: int) -> bool:
    return bool(mask.item(token >> 5) >> (token & 31) & 1)


def only_token(mask: Mask) -> int | None:
    """The mask's token, if it has exactly one."""
    if np.count_nonzero(mask) != 1:
        return None
    index = int(mask.argmax())
    word: int = mask.item(index)
    return 32 * index + word.bit_length() - 1 if word.bit_count() == 1 else None


def unpacked(mask: UInt32[Array, " words"], vocab: int) -> Bool[Array, " vocab"]:
    bits = mask[:, None] >> jnp.arange(32, dtype=jnp.uint32) & 1
    return bits.ravel()[:vocab] == 1
