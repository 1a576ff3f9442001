"""Converts the replies of vLLM, SGLang and llama.cpp, whole or streamed, into rows.

A reply comes from another program, so every field's type is checked before it is used. A malformed
reply raises InputError, and any other exception from here is a bug of ours.
"""

from collections.abc import Mapping
from typing import Any

from mtp_jax.errors import InputError
from mtp_jax.utils.json_fields import (
    JsonObject,
    optional_count,
    optional_id,
    optional_list,
    optional_object,
    parse_json,
    require_list,
    require_object,
    require_objects,
)

Row = dict[str, Any]
"""One output in the format that `verify` documents: `prompt_token_ids`, `token_ids` and so on."""


def is_reply(record: JsonObject) -> bool:
    return "choices" in record or is_sglang_native(record)


def is_sglang_native(reply: JsonObject) -> bool:
    """Whether a reply is from SGLang's own `/generate` route instead of an OpenAI route."""
    return "meta_info" in reply


def rows_of(reply: JsonObject) -> list[Row]:
    """Return a row for each choice of a reply. A field that the reply lacks is None."""
    if is_sglang_native(reply):
        return [_sglang_row(reply)]
    choices = require_objects("choices", reply.get("choices"))
    rows = [_choice_row(choice, reply) for choice in choices]
    if len(rows) == 1:
        _check_usage(rows[0], reply)
    elif reply.get("id") is not None:
        for row, choice in zip(rows, choices, strict=True):
            row["id"] = f"{reply['id']}/{choice.get('index')}"
    return rows


def replies_in_stream(text: str) -> list[JsonObject]:
    """Reassemble whole replies from the server-sent events of one or more streams."""
    replies: dict[tuple[str, str | int | None], dict[str, Any]] = {}
    for line in text.split("\n"):
        data = line.removeprefix("data:").strip()
        if not line.startswith("data:") or data == "[DONE]":
            continue
        chunk = require_object("each event of a stream", parse_json(data))
        if chunk.get("error"):
            raise InputError(f"the stream ends in an error: {chunk['error']!s:.200}")
        if is_sglang_native(chunk):  # Each of these chunks holds the whole reply so far.
            meta_info = require_object("meta_info", chunk["meta_info"])
            replies["sglang", optional_id(meta_info, "id")] = dict(chunk)
        else:
            reply = replies.setdefault(("openai", optional_id(chunk, "id")), {"choices": []})
            _add_chunk(reply, chunk)
    return list(replies.values())


def _choice_row(choice: JsonObject, reply: JsonObject) -> Row:
    scores = optional_object(choice, "logprobs")
    entries = require_objects("logprobs.content", optional_list(scores, "content"))
    logprobs = optional_list(scores, "token_logprobs") or _column(entries, "logprob") or None
    token_ids = _first_given(choice, "token_ids", "response_token_ids")
    if token_ids is not None:
        token_ids = require_list("token_ids", token_ids)
    elif entries and "id" in entries[0]:
        token_ids, logprobs = _llama_cpp_tokens(entries, reply)
    return {
        "id": reply.get("id"),
        "prompt_token_ids": choice.get("prompt_token_ids") or reply.get("prompt_token_ids"),
        "token_ids": token_ids,
        "text": _whole_text(choice),
        "logprobs": logprobs,
        "finish_reason": choice.get("finish_reason"),
    }


def _whole_text(choice: JsonObject) -> Any:
    """Return None if the server has parsed reasoning or tool calls out of the model's text."""
    message = optional_object(choice, "message")
    if _first_given(message, "reasoning", "reasoning_content") or message.get("tool_calls"):
        return None
    return choice.get("text", message.get("content"))


def _check_usage(row: Row, reply: JsonObject) -> None:
    """Refuse a reply that has lost token ids. Only its end token may be left out."""
    counted = optional_count(optional_object(reply, "usage"), "completion_tokens") or 0
    token_ids = row["token_ids"]
    if token_ids and counted > len(token_ids) + 1:
        raise InputError(f"it has {len(token_ids)} token ids, but its usage counts {counted}")


def _llama_cpp_tokens(
    entries: list[JsonObject], reply: JsonObject
) -> tuple[list[Any] | None, list[Any] | None]:
    """Return the token ids and log-probabilities, or None for both if some tokens are missing.

    llama.cpp gives ids only within its log-probability entries, and may leave entries out. With
    speculation it reports a 0 with no alternatives where it has computed no log-probability.
    """
    if len(entries) != optional_object(reply, "timings").get("predicted_n", len(entries)):
        return None, None
    logprobs = [
        logprob if logprob or entry.get("top_logprobs") else None
        for entry, logprob in zip(entries, _column(entries, "logprob"), strict=True)
    ]
    return _column(entries, "id"), logprobs


def _column(entries: list[JsonObject], key: str) -> list[Any]:
    if not all(key in entry for entry in entries):
        raise InputError(f"each item of logprobs.content must have the key {key!r}")
    return [entry[key] for entry in entries]


def _sglang_row(reply: JsonObject) -> Row:
    meta_info = require_object("meta_info", reply["meta_info"])
    _, prompt_ids = _sglang_tokens(meta_info, "input_token_logprobs")
    logprobs, token_ids = _sglang_tokens(meta_info, "output_token_logprobs")
    is_whole_prompt = len(prompt_ids) == meta_info.get("prompt_tokens", len(prompt_ids))
    return {
        "id": meta_info.get("id"),
        "prompt_token_ids": prompt_ids if prompt_ids and is_whole_prompt else None,
        "token_ids": token_ids or reply.get("output_ids"),
        "text": reply.get("text"),
        "logprobs": logprobs or None,
        "finish_reason": optional_object(meta_info, "finish_reason").get("type"),
    }


def _sglang_tokens(meta_info: JsonObject, key: str) -> tuple[list[Any], list[Any]]:
    """Split SGLang's [log-probability, id, text] triples into log-probabilities and ids."""
    triples = optional_list(meta_info, key)
    for triple in triples:
        if not isinstance(triple, list | tuple) or len(triple) < 2:
            raise InputError(f"each item of {key} must be [logprob, id, text], not {triple!r:.60}")
    return [triple[0] for triple in triples], [triple[1] for triple in triples]


def _add_chunk(reply: dict[str, Any], chunk: JsonObject) -> None:
    for key, value in chunk.items():
        if key != "choices" and value is not None:
            reply[key] = value
    for piece in require_objects("choices", chunk.get("choices")):
        index = optional_count(piece, "index") or 0
        choice = next((choice for choice in reply["choices"] if choice["index"] == index), None)
        if choice is None:
            choice = {"index": index}
            reply["choices"].append(choice)
        renamed = {"message" if key == "delta" else key: value for key, value in piece.items()}
        _append_fields(choice, renamed)


def _append_fields(whole: dict[str, Any], piece: JsonObject) -> None:
    """Append the texts and lists of `piece` to those of `whole`. Other values are replaced."""
    for key, value in piece.items():
        if isinstance(value, Mapping):
            _require_same_type(key, whole.setdefault(key, {}), value)
            _append_fields(whole[key], value)
        elif key in whole and key != "prompt_token_ids" and isinstance(value, str | list):
            _require_same_type(key, whole[key], value)
            whole[key] += value
        elif value is not None:
            whole[key] = value


def _require_same_type(key: str, earlier: object, later: object) -> None:
    if type(earlier) is not type(later):
        raise InputError(f"{key!r:.60} changes its type from one event of the stream to the next")


def _first_given(fields: JsonObject, *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
