"""Checks a conversation in OpenAI's form, and converts it to what chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, groupby, takewhile
from typing import Any

from mtp_jax.errors import InputError

Conversation = Sequence[Mapping[str, Any]]
Message = dict[str, Any]
_REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"


def is_several(messages: object) -> bool:
    """Whether this is a list of conversations, and not one conversation."""
    first = messages[0] if isinstance(messages, list | tuple) and messages else None
    return isinstance(first, list | tuple)


def for_template(message: object, between_parts: str) -> Message:
    """A copy whose content is one text, and whose calls have objects as their arguments."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"a message must be a dict with a role and content, not {message!r:.60}")
    if message.get("audio"):
        raise InputError("a message can hold only text, not audio")
    content = message.get("content")
    if content is None and message["role"] in ("assistant", "tool"):
        content = message.get("refusal") or ""
    if isinstance(content, list):
        content = between_parts.join(map(_text_of, content))
    if not isinstance(content, str):
        raise InputError(f"a message's content must be text, not {content!r:.60}")
    changed: Message = {"content": content}
    if message["role"] == "developer":
        changed["role"] = "system"
    thoughts = [message[key] for key in _REASONING_FIELDS if isinstance(message.get(key), str)]
    if thoughts:  # Templates know it under either name.
        changed |= dict.fromkeys(_REASONING_FIELDS[:2], next(filter(None, thoughts), ""))
    if isinstance(message.get("tool_calls"), list):
        changed["tool_calls"] = list(map(_with_parsed_arguments, message["tool_calls"]))
    return {**message, **changed}


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """For a template that takes no other. Those at the start are joined.

    A later one becomes a note in the message next to it, in the tags that coding agents use. At
    the front it would defeat the prefix cache. So would a user's message of its own, before which
    Qwen's templates drop all reasoning.
    """
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    texts = filter(None, (message["content"] for message in leading))
    kept = [leading[0] | {"content": "\n\n".join(texts)}] if leading else []
    waiting: list[str] = []  # The notes after an assistant's message.
    for is_system, run in groupby(messages[len(leading) :], lambda one: one["role"] == "system"):
        group = list(run)
        if is_system:
            waiting = [_note(message["content"]) for message in group if message["content"]]
            if kept[-1]["role"] != "assistant":
                kept[-1] = kept[-1] | {"content": "\n\n".join([kept[-1]["content"], *waiting])}
                waiting = []
            continue
        if waiting and group[0]["role"] == "assistant":
            kept.append({"role": "user", "content": "\n\n".join(waiting)})
        elif waiting:
            group[0] = group[0] | {"content": "\n\n".join([*waiting, group[0]["content"]])}
        kept += group
        waiting = []
    return kept + [{"role": "user", "content": "\n\n".join(waiting)}] * bool(waiting)


def _note(text: str) -> str:
    return f"<system-reminder>\n{text}\n</system-reminder>"


def _text_of(part: object) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else None
    if not isinstance(text, str):
        kind = part.get("type", part) if isinstance(part, Mapping) else part
        raise InputError(f"a message can hold only text, not {kind!r:.60}")
    return text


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
