"""A checkpoint's chat template, rendered in a sandbox."""

import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mtp_jax.checkpoint.folder import read_json, read_text
from mtp_jax.errors import CheckpointError, InputError
from mtp_jax.text.tokenizer import Tokenizer
from mtp_jax.utils.text_files import read_text_file

Conversation = Sequence[Mapping[str, Any]]
_MAX_TEMPLATE_BYTES = 1 << 20
_MAX_SPELLED_TOKENS = 1 << 17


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


def is_several(messages: object) -> bool:
    """Whether this is a list of conversations, and not one conversation."""
    first = messages[0] if isinstance(messages, list | tuple) and messages else None
    return isinstance(first, list | tuple)


def find_template(folder: Path, tokenizer: Tokenizer) -> str | None:
    """The template's source, from whichever of its three published places has it."""
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    settings = read_json(folder / "chat_template.json", optional=True) or tokenizer.settings
    source = settings.get("chat_template")
    if isinstance(source, list):
        entries = [entry for entry in source if isinstance(entry, dict)]
        defaults = [entry.get("template") for entry in entries if entry.get("name") == "default"]
        source = defaults[-1] if defaults else None
    return source if isinstance(source, str) else None


class ChatTemplate:
    """Renders conversations as prompts.

    Only the template can write a special token. If a message spells one, that stays plain text.
    """

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
            if token := tokenizer.named_token(name):
                sandbox.globals[name] = token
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
        converted = [_for_template(message, self._between_parts) for message in messages]
        converted = with_results_in_order(converted)
        continues = variables.get("continue_final_message")
        if continues and variables.get("add_generation_prompt"):
            raise InputError("continue_final_message needs add_generation_prompt to be false")
        if continues:
            converted[-1]["content"] += f"{self._end_mark} "
        try:
            text = self._rendered(converted, variables)
        except InputError:
            if all(message["role"] != "system" for message in converted[1:]):
                raise
            text = self._rendered(_with_one_system_message(converted), variables)
        text = self._cut_at_end_mark(text) if continues else text
        pieces = text.split(self._mark, limit + 1)  # Each has a token, so more cannot fit.
        ids: list[int] = []
        for piece in pieces:
            ids += self._tokenizer.encode(piece, limit, name, templated=True)
            if len(ids) > limit:
                raise InputError(f"the conversation has more tokens than {name}={limit}")
        return "".join(pieces), ids

    def _cut_at_end_mark(self, text: str) -> str:
        """A template that trims the space after the mark would have trimmed the message too."""
        before, found, after = text.rpartition(self._end_mark)
        if not found or self._end_mark in before:
            raise InputError(
                "continue_final_message needs a template that writes the last message once"
            )
        return before if after.startswith(" ") else before.rstrip()

    def _rendered(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            marked = _Marker(self._special, self._mark).marked({**variables, "messages": messages})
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


def with_results_in_order(messages: Conversation) -> list[Any]:
    """Put the results of tool calls in the order of the calls, since templates write no ids."""
    ordered: list[Any] = []
    ids: list[Any] = []
    for is_assistant, run in groupby(messages, lambda message: message["role"] == "assistant"):
        turn = list(run)
        if is_assistant:
            listed = (message.get("tool_calls") for message in turn)
            calls = [call for one in listed if isinstance(one, list) for call in one]
            ids = [call.get("id") if isinstance(call, Mapping) else None for call in calls]
        ordered += turn if is_assistant else _answering(ids, turn)
    return ordered


def _answering(ids: list[Any], turn: list[Any]) -> list[Any]:
    """A call that has no result gets an empty one, if a later call's would take its place."""
    results = [message for message in turn if message["role"] == "tool"]
    given = [result.get("tool_call_id") for result in results]
    if not all(isinstance(one, str) for one in (*ids, *given)) or given == ids[: len(given)]:
        return turn
    by_id: dict[str, list[Any]] = {one: [] for one in ids}
    if len(by_id) < len(ids) or not by_id.keys() >= set(given):
        return turn  # Such ids do not say which call a result answers.
    for one, result in zip(given, results, strict=True):
        by_id[one].append(result)
    while not by_id[next(reversed(by_id))]:
        by_id.popitem()
    empty = {"role": "tool", "content": ""}
    filled = (own or [empty | {"tool_call_id": one}] for one, own in by_id.items())
    return [*chain(*filled), *(message for message in turn if message["role"] != "tool")]


def _with_one_system_message(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Merge all of them into a first one, as vLLM does for a template that allows no other."""
    texts = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _for_template(message: object, between_parts: str) -> dict[str, Any]:
    """Check a message in OpenAI's form, and convert it to what Qwen's templates expect."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"a message must be a dict with a role and content, not {message!r:.60}")
    content = message.get("content")
    if content is None and message["role"] in ("assistant", "tool"):
        content = ""
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
                raise InputError(f"a message can hold only text, not {part!r:.60}")
        content = between_parts.join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"a message's content must be text, not {content!r:.60}")
    changed: dict[str, Any] = {"content": content}
    if message["role"] == "developer":
        changed["role"] = "system"
    if isinstance(message.get("reasoning"), str) and not message.get("reasoning_content"):
        changed["reasoning_content"] = message["reasoning"]
    if isinstance(message.get("tool_calls"), list):
        changed["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
    return {**message, **changed}


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI sends a call's arguments as JSON text, but templates expect an object.

    Text that is no object is kept under a key of its own. Refusing a call that was cut short would
    make every later turn of its conversation fail too.
    """
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        return call
    arguments = given = function.get("arguments") or {}
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(given) or {}
    if not isinstance(arguments, Mapping):
        arguments = {"INVALID_JSON": given}
    return {**call, "function": {**function, "arguments": arguments}}


def _to_json(value: Any, **options: Any) -> str:
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)
