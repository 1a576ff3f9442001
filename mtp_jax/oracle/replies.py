"""Converts the replies of vLLM, SGLang and llama.cpp, whole or streamed, into rows.

A reply comes from another program, so every field's type is checked before it is used. A malformed
reply raises InputError, and any other exception from here is a bug of ours.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from mtp_jax.errors import InputError
from mtp_jax.oracle.native_replies import (
    OutputFields,
    check_count,
    column,
    is_llama_cpp_native,
    is_sglang_native,
    llama_cpp_row,
    llama_cpp_tokens,
    sglang_row,
    with_llama_cpp_chunk,
    with_sglang_chunk,
)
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

_TELLING_KEYS = "matched_stop", "stop_reason"  # Even as null, they show which engine it is.


def is_reply(record: JsonObject) -> bool:
    return "choices" in record or is_sglang_native(record) or is_llama_cpp_native(record)


def rows_of(reply: JsonObject) -> list[OutputFields]:
    """Return a row for each choice of a reply. A field that the reply lacks is None."""
    if is_sglang_native(reply):
        return [sglang_row(reply)]
    if is_llama_cpp_native(reply):
        return [llama_cpp_row(reply)]
    choices = require_objects("choices", reply.get("choices"))
    rows = [_choice_row(choice, reply) for choice in choices]
    usage = optional_object(reply, "usage")
    for row, choice in zip(rows, choices, strict=True):
        if len(rows) == 1 or "message" in choice:  # Otherwise several prompts may have been added.
            row["prompt_tokens"] = usage.get("prompt_tokens")
        if len(rows) == 1 and "message" in choice:
            row["completion_tokens"] = usage.get("completion_tokens")
        if len(rows) > 1 and reply.get("id") is not None:
            row["id"] = f"{reply['id']}/{choice.get('index')}"
    if len(rows) == 1 and rows[0]["token_ids"]:
        check_count(rows[0]["token_ids"], optional_count(usage, "completion_tokens") or 0)
    return rows


def replies_in_stream(text: str) -> list[JsonObject]:
    """Reassemble whole replies from the server-sent events of one or more streams."""
    replies: dict[tuple[Any, ...], dict[str, Any]] = {}
    ended: Counter[int | None] = Counter()  # llama.cpp's own streams have no ids.
    for line in text.split("\n"):
        data = line.removeprefix("data:").strip()
        if not line.startswith("data:") or data == "[DONE]":
            continue
        chunk = require_object("each event of a stream", parse_json(data))
        if chunk.get("error"):
            raise InputError(f"the stream ends in an error: {chunk['error']!s:.200}")
        key: tuple[Any, ...]
        if is_sglang_native(chunk):
            key = "sglang", optional_id(require_object("meta_info", chunk["meta_info"]), "id")
            replies[key] = with_sglang_chunk(replies.get(key, {}), chunk)
        elif is_llama_cpp_native(chunk):
            index = optional_count(chunk, "index")
            key = "llama.cpp", index, ended[index]
            replies[key] = with_llama_cpp_chunk(replies.get(key, {}), chunk)
            ended[index] += bool(chunk.get("stop"))
        else:
            reply = replies.setdefault(("openai", optional_id(chunk, "id")), {"choices": []})
            _add_chunk(reply, chunk)
    return list(replies.values())


def _choice_row(choice: JsonObject, reply: JsonObject) -> OutputFields:
    scores = optional_object(choice, "logprobs")
    entries = require_objects("logprobs.content", optional_list(scores, "content"))
    token_ids = _first_given(choice, "token_ids", "response_token_ids")
    if token_ids is None and entries and "id" in entries[0]:
        count = optional_object(reply, "timings").get("predicted_n", len(entries))
        token_ids, logprobs = llama_cpp_tokens(entries, count)
    else:
        token_ids = None if token_ids is None else require_list("token_ids", token_ids)
        logprobs = optional_list(scores, "token_logprobs") or column(entries, "logprob") or None
    return {
        "id": reply.get("id"),
        "engine": _engine_of(choice, reply),
        "prompt_token_ids": choice.get("prompt_token_ids") or reply.get("prompt_token_ids"),
        "token_ids": token_ids,
        "text": _whole_text(choice),
        "logprobs": logprobs,
        "finish_reason": choice.get("finish_reason"),
    }


def _engine_of(choice: JsonObject, reply: JsonObject) -> str | None:
    """Recognise an engine by the fields that it adds to OpenAI's. Our own are vLLM's."""
    fingerprint = str(reply.get("system_fingerprint"))
    if "matched_stop" in choice or "response_token_ids" in choice:
        return "sglang-chat" if "message" in choice else "sglang"
    if "timings" in reply or re.match(r"b\d+-", fingerprint):
        return "llama.cpp"
    return "vllm" if "stop_reason" in choice or fingerprint.startswith("vllm-") else None


def _whole_text(choice: JsonObject) -> Any:
    """Return None if the server has parsed reasoning or tool calls out of the model's text."""
    message = optional_object(choice, "message")
    if _first_given(message, "reasoning", "reasoning_content") or message.get("tool_calls"):
        return None
    return choice.get("text", message.get("content"))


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
        elif value is not None or key in _TELLING_KEYS:
            whole[key] = value


def _require_same_type(key: str, earlier: object, later: object) -> None:
    if type(earlier) is not type(later):
        raise InputError(f"{key!r:.60} changes its type from one event of the stream to the next")


def _first_given(fields: JsonObject, *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
