"""A checkpoint's chat template, rendered in a sandbox."""

import json
import os
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mtp_jax.checkpoint.folder import TOOL_TEMPLATE, read_json, read_text
from mtp_jax.errors import CheckpointError, InputError
from mtp_jax.text.messages import (
    Conversation,
    Message,
    for_template,
    with_one_system_message,
    with_results_in_order,
)
from mtp_jax.text.tokenizer import Tokenizer
from mtp_jax.utils.text_files import read_text_file

_MAX_TEMPLATE_BYTES = 1 << 20
_MAX_SPELLED_TOKENS = 1 << 17
_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_QUESTION = {"role": "user", "content": "first-question"}


def template_source(name: str, given: object) -> str:
    """The text of a template, which a user gives either as that or as the path of a file."""
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(given):
        raise InputError(f"{name} is neither a file nor a Jinja template: {given!r:.100}")
    source = read_text_file(Path(given), _MAX_TEMPLATE_BYTES)
    if "{{" not in source and "{%" not in source:
        raise InputError(f"{name}: {given} holds no Jinja template")
    return source


def find_template(folder: Path, tokenizer: Tokenizer, name: str = "default") -> str | None:
    """The source of the template `default` or `tool_use`, from whichever place has it."""
    if (folder / "chat_template.jinja").exists():
        file = folder / ("chat_template.jinja" if name == "default" else TOOL_TEMPLATE)
        return read_text(file) if file.exists() else None
    settings = read_json(folder / "chat_template.json", optional=True) or tokenizer.settings
    listed = settings.get("chat_template")
    if not isinstance(listed, list):
        listed = [{"name": "default", "template": listed}]
    entries = [entry for entry in listed if isinstance(entry, dict) and entry.get("name") == name]
    source = entries[-1].get("template") if entries else None
    return source if isinstance(source, str) else None


class ChatTemplate:
    """Renders conversations as prompts.

    Only the template can write a special token. If a message spells one, that stays plain text.
    """

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        sandbox.globals |= {"tools": None, "documents": None, **tokenizer.named_tokens()}
        try:
            self._template = sandbox.from_string(source)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise CheckpointError(f"the chat template is not valid Jinja: {error}") from error
        self._tokenizer = tokenizer
        # Qwen3.5's template takes a message's parts as a list, and writes nothing between them.
        self._between_parts = "" if re.search(r"for \w+ in [\w.]*content\b", source) else "\n"
        # A mark after the first character of each special token in a message shows where to cut
        # the rendered text, so that the tokenizer never sees that token whole.
        self._mark = secrets.token_hex(16)
        self._end_mark = secrets.token_hex(16)
        self._special = [token for token in tokenizer.special_tokens if token[1:]]

    def render(
        self, messages: Conversation, limit: int, variables: Mapping[str, Any], name: str
    ) -> tuple[str, list[int]]:
        """The prompt for a conversation, as text and as ids. Errors call the limit `name`."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError(f"messages must be a list that is not empty, not {messages!r:.60}")
        converted = [for_template(message, self._between_parts) for message in messages]
        converted = with_results_in_order(converted)
        continues = variables.get("continue_final_message")
        if continues and variables.get("add_generation_prompt"):
            raise InputError("continue_final_message needs add_generation_prompt to be false")
        if continues:
            converted[-1]["content"] += f"{self._end_mark} "
        if any(one["role"] == "system" for one in converted[1:]) and not self._shows_every_system:
            converted = with_one_system_message(converted)
        text = self._rendered(converted, self._with_known_effort(variables))
        text = self._cut_at_end_mark(text) if continues else text
        pieces = text.split(self._mark, limit + 1)  # Each has a token, so more cannot fit.
        ids: list[int] = []
        for piece in pieces:
            ids += self._tokenizer.encode(piece, limit, name, templated=True)
            if len(ids) > limit:
                raise InputError(f"the conversation has more tokens than {name}={limit}")
        return "".join(pieces), ids

    def _shows(self, messages: list[Message], texts: list[str], **variables: Any) -> bool:
        """Whether the template takes these messages, and writes all of the texts."""
        try:
            written = self._template.render(variables, messages=messages)
        except Exception:  # The template is the checkpoint's code, and can raise anything.
            return False
        return all(text in written for text in texts)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates read a message's content only as a list of parts."""
        texts = [_QUESTION["content"]]
        return not self._shows([_QUESTION], texts) and self._shows([_in_parts(_QUESTION)], texts)

    @cached_property
    def _shows_every_system(self) -> bool:
        notes = [{"role": "system", "content": f"note-{number}"} for number in range(3)]
        messages = self._shaped([*notes[:2], _QUESTION, notes[2]])
        return self._shows(messages, [note["content"] for note in notes])

    def _shaped(self, messages: list[Message]) -> list[Message]:
        return list(map(_in_parts, messages)) if self._needs_parts else messages

    def _with_known_effort(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """If the template refuses an effort, take the nearest that it knows: of two, the higher."""
        asked = variables.get("reasoning_effort")
        if asked not in _EFFORTS:
            return variables
        level = _EFFORTS.index(asked) + 0.1
        question = self._shaped([_QUESTION])
        thinking = {key: variables[key] for key in variables.keys() & {"enable_thinking"}}
        for effort in sorted(_EFFORTS, key=lambda one: abs(_EFFORTS.index(one) - level)):
            turns_it_off = effort == "none" != asked
            if not turns_it_off and self._shows(question, [], reasoning_effort=effort, **thinking):
                return {**variables, "reasoning_effort": effort}
        return variables

    def _cut_at_end_mark(self, text: str) -> str:
        """A template that trims the space after the mark would have trimmed the message too."""
        before, found, after = text.rpartition(self._end_mark)
        if not found or self._end_mark in before:
            raise InputError(
                "continue_final_message needs a template that writes the last message once"
            )
        return before if after.startswith(" ") else before.rstrip()

    def _rendered(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        variables = {**variables, "messages": self._shaped(messages)}
        try:
            marked = _Marker(self._special, self._mark).marked(variables)
        except RecursionError:
            raise InputError("the messages or the tools are nested too deeply") from None
        try:
            return self._template.render(marked)
        except Exception as error:  # The template is the checkpoint's code, and can raise anything.
            raise InputError(f"the chat template refused the messages: {error}") from error


class _Marker:
    """Puts a mark into every special token that one conversation spells."""

    def __init__(self, special: list[str], mark: str) -> None:
        self._special = special
        self._mark = mark
        self._count = 0

    def marked(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._marked_text(key): self.marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(item) for item in value]
        return self._marked_text(value)

    def _marked_text(self, value: Any) -> Any:
        """One regular expression would hold the GIL for seconds on a long text."""
        for token in self._special if isinstance(value, str) else ():
            found = value.count(token)
            self._count += found
            if self._count > _MAX_SPELLED_TOKENS:
                raise InputError(f"the messages spell over {_MAX_SPELLED_TOKENS:,} special tokens")
            for _ in range(2 if found else 0):  # A token may overlap itself.
                value = value.replace(token, token[0] + self._mark + token[1:])
        return value


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


class _Generation(Extension):
    """transformers' tag around the assistant's words, which matters only in training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Its arguments are those of transformers' filter."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
