"""Escapes the characters with which a user's or a model's text could control a terminal."""

import re

# Control characters other than tab and line feed, those that reorder what is shown, and surrogates.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Return `text` with each such character replaced by its backslash escape."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
