"""Follows an output through its reasoning, by the same tags in its text as `ReplyParser`."""

import codecs
from enum import Enum, auto
from typing import NamedTuple

from mtp_jax.text.frontend import Frontend
from mtp_jax.text.reply import THINK_END, THINK_START, TURN_START, ends_in_reasoning

_OPENING = THINK_START.encode()
_CLOSING = THINK_END.encode()


class Phase(Enum):
    UNDECIDED = auto()  # The output may yet begin with `<think>`.
    REASONING = auto()
    ANSWER = auto()


class Progress(NamedTuple):
    phase: Phase
    tokens: int = 0  # The tokens of this phase so far.
    partial_tag: bytes = b""  # As much of the next tag as the output ends with.
    partial_character: bytes = b""  # The bytes of a character that the reasoning has only begun.

    def after(self, token: bytes) -> "Progress":
        if self.phase is Phase.ANSWER:
            return Progress(Phase.ANSWER, self.tokens + 1)
        text = self.partial_tag + token
        if self.phase is Phase.UNDECIDED:
            text = text.lstrip()
            if text.startswith(_OPENING):
                return Progress(Phase.REASONING).after(text[len(_OPENING) :])._replace(tokens=0)
            is_possible = _OPENING.startswith(text)
            return Progress(Phase.UNDECIDED, 0, text) if is_possible else Progress(Phase.ANSWER)
        if _CLOSING in text:
            return Progress(Phase.ANSWER)
        tail = text[text.rfind(b"<") :]
        begun = self.partial_character + token
        _, used = codecs.utf_8_decode(begun, "replace", False)
        tag = tail * _CLOSING.startswith(tail)
        return Progress(Phase.REASONING, self.tokens + 1, tag, begun[used:])


def prompt_ends_in_reasoning(prompt: list[int], frontend: Frontend) -> bool:
    """Only the last turn is decoded, since a prompt may be long."""
    tokenizer = frontend.need_tokenizer("a constraint")
    turn_start = tokenizer.token_id(TURN_START)
    start = len(prompt) - 1 - prompt[::-1].index(turn_start) if turn_start in prompt else 0
    return ends_in_reasoning(tokenizer.decode(prompt[start:]))
