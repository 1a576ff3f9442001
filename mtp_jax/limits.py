"""Numbers that the host and the device agree on."""

BLOCK = 64
"""Tokens in a prefill block, a KV page and a delta-rule chunk, which are one and the same."""

MAX_DRAFTS = 8
MAX_BLOCK_DRAFTS = 15
"""The most for a block drafter. Only an engine that has one makes room for so many."""

SCRATCH = 0
"""The slot, and the page, that padding points at. No request is ever given either."""


def pages_for(tokens: int) -> int:
    return -(-tokens // BLOCK)
