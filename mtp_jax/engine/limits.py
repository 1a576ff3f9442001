"""Numbers that the host and the device agree on."""

from mtp_jax.ops import BLOCK

MAX_DRAFTS = 8

SCRATCH = 0
"""The slot, and the page, that padding points at. No request is ever given either."""


def pages_for(tokens: int) -> int:
    return -(-tokens // BLOCK)
