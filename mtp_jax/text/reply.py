"""Splitting an assistant's turn into reasoning, content and tool calls."""

from dataclasses import dataclass, field

from mtp_jax.text.tool_calls import Tools, ends_inside_a_value, read_call

_THINK = "<think>"
_THOUGHT = "</think>"
_CALL = "<tool_call>"
_CALLED = "</tool_call>"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.


@dataclass
class Reply:
    """An assistant's turn, or what it has gained."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Parses a turn as it comes. However the text is cut, the pieces add up to the same reply.

    Calls are looked for only if there are `tools`. One is given when it is whole, and one that is
    malformed or cut short stays in the content.
    """

    def __init__(self, prompt: str | None = None, tools: Tools | None = None) -> None:
        # Some templates open the reasoning themselves.
        self._read = self._reasoning if (prompt or "").rstrip().endswith(_THINK) else self._opening
        self._tools = tools or ()
        self._reply = Reply()
        self._last = False
        self._text = ""  # Yet to be given out.
        self._after_tag = self._read == self._reasoning  # Line breaks next to a tag are layout.
        self._gap = ""  # The white space before the call that is being read.
        self._searched = 0  # No closing tag of that call starts before here.

    def feed(self, text: str, *, last: bool = False) -> Reply:
        """What `text` adds. Whatever could be the start of a tag is held back until the `last`."""
        self._text = self._text + text
        self._reply = Reply()
        self._last = last
        while self._read():
            pass
        return self._reply

    # Each of these reads what it can, and says whether it has handed over to another.

    def _opening(self) -> bool:
        start = self._text.lstrip()
        if start.startswith(_THINK):
            self._text = start.removeprefix(_THINK)
            self._after_tag = True
            self._read = self._reasoning
        elif self._last or not _THINK.startswith(start):
            self._read = self._content
        return self._read != self._opening

    def _reasoning(self) -> bool:
        text, _, found = self._until(_THOUGHT)
        self._reply.reasoning += text
        if found:
            self._read = self._content
            self._after_tag = True
        return found

    def _content(self) -> bool:
        text, self._gap, found = self._until(_CALL if self._tools else None)
        self._reply.content += text
        if found:
            self._read = self._call
            self._searched = 0
        return found

    def _call(self) -> bool:
        while (end := self._text.find(_CALLED, self._searched)) >= 0:
            self._searched = end + 1
            if not ends_inside_a_value(self._text[:end]):
                break
        if end < 0 and not self._last:
            self._searched = max(self._searched, len(self._text) - len(_CALLED))
            return False
        if end >= 0 and (call := read_call(self._text[:end], self._tools)):
            self._reply.tool_calls.append(ToolCall(*call))
            self._text = self._text[end + len(_CALLED) :]
            self._after_tag = True
        else:
            end = end if end >= 0 else len(self._text)
            # A second opening tag in it may start a sound call.
            if (again := self._text.rfind(_CALL, 0, end)) >= 0:
                end = len(self._text[:again].rstrip("\n"))
            self._reply.content += self._gap + _CALL + self._text[:end]
            self._text = self._text[end:]
            self._after_tag = False
        self._read = self._content
        return True

    def _until(self, tag: str | None) -> tuple[str, str, bool]:
        """Take the text up to `tag`. Gives it, the line breaks before the tag, and if it came."""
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
            text = (text[:start] if start >= 0 and tag.startswith(text[start:]) else text).rstrip(
                "\n"
            )
        self._text = self._text[len(text) :]
        return text, "", False
