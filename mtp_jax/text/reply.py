"""Splitting an assistant's turn into reasoning, content and tool calls."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from mtp_jax.errors import InputError
from mtp_jax.text.tool_calls import Tools, ends_inside_a_value, read_call

_THINK_START = "<think>"
_THINK_END = "</think>"
_CALL_START = "<tool_call>"
_CALL_END = "</tool_call>"


@dataclass(frozen=True)
class ToolCall:
    """A call of one of the tools that the request offered."""

    name: str
    arguments: str  # A JSON object.


@dataclass
class Reply:
    """An assistant's turn, or the part of it that one call of `ReplyParser.feed` added."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Parses a turn as it is generated. However the text is cut, the parts add up to one reply.

    Tool calls are looked for only if there are `tools`. A call is returned once it is complete.
    One that is malformed or cut short stays in the content.
    """

    def __init__(self, prompt: str | None = None, tools: Tools | None = None) -> None:
        self._tools = tools or ()
        if not isinstance(self._tools, Iterable):
            raise InputError(f"tools must be a list, not {tools!r:.60}")
        in_reasoning = (prompt or "").rstrip().endswith(_THINK_START)  # The template opened it.
        self._state = self._read_reasoning if in_reasoning else self._read_opening
        self._reply = Reply()
        self._last = False
        self._text = ""  # What has been fed and not yet returned.
        self._after_tag = in_reasoning  # Line breaks next to a tag are layout, and are dropped.
        self._gap = ""  # The white space before the call that is being read.
        self._searched = 0  # No closing tag of that call starts before here.

    def feed(self, text: str, *, last: bool = False) -> Reply:
        """Return what `text` adds to the reply.

        Text that could be the start of a tag is held back, unless this is the `last` call.
        """
        self._text += text
        self._reply = Reply()
        self._last = last
        while self._state():
            pass
        return self._reply

    # The parser's states. Each reads what it can, and returns whether it moved to another state.

    def _read_opening(self) -> bool:
        start = self._text.lstrip()
        if start.startswith(_THINK_START):
            self._text = start.removeprefix(_THINK_START)
            self._after_tag = True
            self._state = self._read_reasoning
        elif self._last or not _THINK_START.startswith(start):
            self._state = self._read_content
        return self._state != self._read_opening

    def _read_reasoning(self) -> bool:
        text, _, found = self._take_until(_THINK_END)
        self._reply.reasoning += text
        if found:
            self._state = self._read_content
            self._after_tag = True
        return found

    def _read_content(self) -> bool:
        text, self._gap, found = self._take_until(_CALL_START if self._tools else None)
        self._reply.content += text
        if found:
            self._state = self._read_call
            self._searched = 0
        return found

    def _read_call(self) -> bool:
        while (end := self._text.find(_CALL_END, self._searched)) >= 0:
            self._searched = end + 1
            if not ends_inside_a_value(self._text[:end]):
                break
        if end < 0 and not self._last:
            self._searched = max(self._searched, len(self._text) - len(_CALL_END))
            return False
        if end >= 0 and (call := read_call(self._text[:end], self._tools)):
            self._reply.tool_calls.append(ToolCall(*call))
            self._text = self._text[end + len(_CALL_END) :]
            self._after_tag = True
        else:
            end = end if end >= 0 else len(self._text)
            # The call is malformed, but a second opening tag in it may start a valid one.
            if (again := self._text.rfind(_CALL_START, 0, end)) >= 0:
                end = len(self._text[:again].rstrip("\n"))
            self._reply.content += self._gap + _CALL_START + self._text[:end]
            self._text = self._text[end:]
            self._after_tag = False
        self._state = self._read_content
        return True

    def _take_until(self, tag: str | None) -> tuple[str, str, bool]:
        """Take the text up to `tag`.

        Return that text, the line breaks between it and the tag, and whether the tag was found.
        """
        if self._after_tag:
            self._text = self._text.lstrip("\n")
            self._after_tag = not self._text
        if tag and tag in self._text:
            before, _, self._text = self._text.partition(tag)
            text = before.rstrip("\n")
            return text, before[len(text) :], True
        text = self._text
        if tag and not self._last:
            start = text.rfind("<", -len(tag))
            if start >= 0 and tag.startswith(text[start:]):
                text = text[:start]
            text = text.rstrip("\n")
        self._text = self._text[len(text) :]
        return text, "", False
