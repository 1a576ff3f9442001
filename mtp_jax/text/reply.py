"""Splitting an assistant's turn into reasoning, content and tool calls."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from mtp_jax.errors import InputError
from mtp_jax.text import tool_calls
from mtp_jax.text.tool_calls import (
    CALL_END,
    CALL_START,
    FUNCTION,
    FUNCTION_END,
    FUNCTION_START,
    ToolCall,
)
from mtp_jax.text.tool_schemas import Parameters, Tools

THINK_START = "<think>"
THINK_END = "</think>"
TURN_START = "<|im_start|>"
_LONGEST_NAME = 256


@dataclass
class Reply:
    """An assistant's turn, or the part of it that one call of `ReplyParser.feed` added."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


def ends_in_reasoning(prompt: str) -> bool:
    """Whether a prompt has opened the assistant's reasoning, and has not closed it."""
    _, has_turns, turn = prompt.rpartition(TURN_START)
    role, _, text = turn.partition("\n")
    has_begun = has_turns and role == "assistant" and text.lstrip().startswith(THINK_START)
    return bool(has_begun and THINK_END not in text) or prompt.rstrip().endswith(THINK_START)


class ReplyParser:
    """Parses a turn as it is generated. However the text is cut, the parts add up to one reply.

    Tool calls are looked for only if there are `tools`. A call is returned once it is complete.
    One that is malformed or cut short stays in the content.
    """

    def __init__(self, prompt: str | None = None, tools: Tools | None = None) -> None:
        self._tools = tools or ()
        if not isinstance(self._tools, Iterable):
            raise InputError(f"tools must be a list, not {tools!r:.60}")
        in_reasoning = ends_in_reasoning(prompt or "")
        self._state = self._read_reasoning if in_reasoning else self._read_opening
        self._reply = Reply()
        self._last = False
        self._text = ""  # What has been fed and not yet returned.
        # Line breaks next to a tag are layout, and are dropped.
        self._after_tag = (prompt or "").rstrip().endswith(THINK_START)
        self._gap = ""  # The white space before the call that is being read.
        self._searched = 0  # No closing tag of that call starts before here.
        self._is_bare = False  # Whether that call has no `<tool_call>` around it.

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
        if start.startswith(THINK_START):
            self._text = start.removeprefix(THINK_START)
            self._after_tag = True
            self._state = self._read_reasoning
        elif self._last or not THINK_START.startswith(start):
            self._state = self._read_content
        return self._state != self._read_opening

    def _read_reasoning(self) -> bool:
        text, self._gap, tag = self._take_until(THINK_END, *[CALL_START] * bool(self._tools))
        self._reply.reasoning += text
        if tag == THINK_END:
            self._state = self._read_content
            self._after_tag = True
        elif tag:
            self._text = self._gap + tag + self._text
            self._state = self._read_call_in_reasoning
            self._searched = 0
        return bool(tag)

    def _read_call_in_reasoning(self) -> bool:
        """Calls count here only if the turn ends with them, and never closes its reasoning."""
        end = self._text.find(THINK_END, self._searched)
        if end >= 0:
            self._reply.reasoning += self._text[:end].rstrip("\n")
            self._text = self._text[end:]
            self._state = self._read_reasoning
            return True
        self._searched = max(len(self._text) - len(THINK_END), 0)
        if self._last:
            start, calls = _final_calls(self._text, self._tools)
            self._reply.reasoning += self._text[:start].rstrip("\n") if calls else self._text
            self._reply.tool_calls += calls
            self._text = ""
        return False

    def _read_content(self) -> bool:
        tags = (CALL_START, FUNCTION_START) if self._tools else ()
        text, self._gap, tag = self._take_until(*tags)
        self._reply.content += text
        if tag:
            self._is_bare = tag == FUNCTION_START
            self._text = tag + self._text if self._is_bare else self._text
            self._state = self._read_name if self._is_bare else self._read_call
            self._searched = 0
        return bool(tag)

    def _read_name(self) -> bool:
        """A `<function>` with nothing around it is a call only if there is such a tool."""
        head = self._text[:_LONGEST_NAME]
        if not (self._last or ">" in head or "\n" in head or len(head) == _LONGEST_NAME):
            return False
        opening = FUNCTION.match(head)
        if opening and Parameters(opening[1].strip(), self._tools).is_offered:
            self._state = self._read_call
            return True
        return self._give_up(len(FUNCTION_START))

    def _read_call(self) -> bool:
        """Only the text up to a closing tag is parsed, so where it was cut cannot matter."""
        closing = FUNCTION_END if self._is_bare else CALL_END
        while (found := self._text.find(closing, self._searched)) >= 0:
            self._searched = found + len(closing)
            with suppress(tool_calls.InsideValue):
                return self._take_calls(self._searched, last=False)
        if not self._last:
            self._searched = max(self._searched, len(self._text) - len(closing))
            return False
        try:
            return self._take_calls(len(self._text), last=True)
        except tool_calls.InsideValue:
            return self._give_up(len(self._text))

    def _take_calls(self, limit: int, *, last: bool) -> bool:
        text = self._text[:limit]
        try:
            if self._is_bare:
                call, end = tool_calls.read_function(text, self._tools, 0, last=last)
                calls = [call]
            else:
                calls, end = tool_calls.read_wrapped(text, self._tools, last=last)
        except tool_calls.Malformed:
            # What is inside a broken call is no call, but a mere mention of the tag hides nothing.
            return self._give_up(limit if tool_calls.looks_like_a_call(text) else 0)
        self._reply.tool_calls += calls
        self._text = self._text[end:]
        self._after_tag = True
        self._state = self._read_stray_end if self._is_bare else self._read_content
        return True

    def _read_stray_end(self) -> bool:
        """A model that leaves out `<tool_call>` often still closes it."""
        rest = self._text.lstrip("\n")
        if not self._last and len(rest) < len(CALL_END) and CALL_END.startswith(rest):
            return False
        self._text = rest.removeprefix(CALL_END)
        self._state = self._read_content
        return True

    def _give_up(self, end: int) -> bool:
        """Leave the opening tag, and the text up to `end`, in the content."""
        opening = "" if self._is_bare else CALL_START
        self._reply.content += self._gap + opening + self._text[:end]
        self._text = self._text[end:]
        self._after_tag = False
        self._state = self._read_content
        return True

    def _take_until(self, *tags: str) -> tuple[str, str, str | None]:
        """Take the text up to the first of the tags.

        Return that text, the line breaks between it and the tag, and the tag if one was found.
        """
        if self._after_tag:
            self._text = self._text.lstrip("\n")
            self._after_tag = not self._text
        if found := [tag for tag in tags if tag in self._text]:
            tag = min(found, key=self._text.index)
            before, _, self._text = self._text.partition(tag)
            text = before.rstrip("\n")
            return text, before[len(text) :], tag
        text = self._text
        if tags and not self._last:
            start = text.rfind("<", -max(map(len, tags)))
            if start >= 0 and any(tag.startswith(text[start:]) for tag in tags):
                text = text[:start]
            text = text.rstrip("\n")
        self._text = self._text[len(text) :]
        return text, "", None


def _final_calls(text: str, tools: Tools) -> tuple[int, list[ToolCall]]:
    """Return the calls that a text ends with, and where the first of them starts."""
    first = position = 0
    calls: list[ToolCall] = []
    while (start := text.find(CALL_START, position)) >= 0:
        if text[position:start].strip() or not calls:
            first = start
            calls = []
        position = start + len(CALL_START)
        try:
            more, length = tool_calls.read_wrapped(text[position:], tools, last=True)
        except (tool_calls.InsideValue, tool_calls.Malformed):
            if tool_calls.looks_like_a_call(text[position:]):
                return 0, []
            calls = []
            continue
        calls += more
        position += length
    return (0, []) if text[position:].strip() else (first, calls)
