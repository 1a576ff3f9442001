"""Converts the replies of vLLM, SGLang and llama.cpp, whole or streamed, into rows.

They may come from OpenAI's routes, SGLang's `/generate` or llama.cpp's `/completion`.
A reply comes from another program, so every field's type is checked before it is used. A malformed
reply raises InputError, and any other exception from here is a bug of ours.
"""

import re
from collections import Counter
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

_TELLING_KEYS = "matched_stop", "stop_reason"  # Even as null, they show which engine it is.

OutputFields = dict[str, Any]
"""One output in the format that `verify` documents: `prompt_token_ids`, `token_ids` and so on."""

_LLAMA_CPP_FINISHES = {"eos": "stop", "word": "stop", "limit": "length"}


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
    if len(rows) == 1 and (routes := optional_object(reply, "sglext").get("routed_experts")):
        rows[0]["routed_experts"] = routes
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
        "model": reply.get("model"),
        "engine_version": reply.get("system_fingerprint"),
        "prompt_token_ids": choice.get("prompt_token_ids") or reply.get("prompt_token_ids"),
        "token_ids": token_ids,
        "text": _whole_text(choice),
        "logprobs": logprobs,
        "finish_reason": choice.get("finish_reason"),
        "routed_experts": choice.get("routed_experts"),
        **_draft_counts(reply),
    }


def _draft_counts(reply: JsonObject) -> OutputFields:
    """llama.cpp leaves them out of its timings if it made no drafts."""
    if not (timings := optional_object(reply, "timings")):
        return {}
    names = {"num_draft_tokens": "draft_n", "num_accepted_draft_tokens": "draft_n_accepted"}
    return {ours: optional_count(timings, theirs) or 0 for ours, theirs in names.items()}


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


def is_sglang_native(reply: JsonObject) -> bool:
    return "meta_info" in reply


def is_llama_cpp_native(reply: JsonObject) -> bool:
    return "content" in reply and "tokens_predicted" in reply


def sglang_row(reply: JsonObject) -> OutputFields:
    meta_info = require_object("meta_info", reply["meta_info"])
    _, prompt_ids = _sglang_tokens(meta_info, "input_token_logprobs")
    logprobs, token_ids = _sglang_tokens(meta_info, "output_token_logprobs")
    is_whole_prompt = len(prompt_ids) == meta_info.get("prompt_tokens", len(prompt_ids))
    if not (prompt_ids and is_whole_prompt):
        prompt_ids = optional_list(reply, "prompt_token_ids")
    token_ids = token_ids or optional_list(reply, "output_ids")
    count = optional_count(meta_info, "completion_tokens")
    if count is not None and token_ids:
        check_count(token_ids, count)
        # Some releases begin `output_ids` with the last tokens of the prompt.
        token_ids = token_ids[max(len(token_ids) - count, 0) :]
        logprobs = logprobs[max(len(logprobs) - count, 0) :]
    return {
        "id": meta_info.get("id"),
        "engine": "sglang",
        "prompt_token_ids": prompt_ids or None,
        "prompt_tokens": meta_info.get("prompt_tokens"),
        "token_ids": token_ids if token_ids or "output_ids" in reply else None,
        "text": reply.get("text"),
        "logprobs": logprobs or None,
        "finish_reason": optional_object(meta_info, "finish_reason").get("type"),
        "routed_experts": meta_info.get("routed_experts"),
    }


def check_count(token_ids: list[Any], counted: int) -> None:
    """Refuse a reply that has lost token ids. Only its end token may be left out."""
    if counted > len(token_ids) + 1:
        raise InputError(f"it has {len(token_ids)} token ids, but its usage counts {counted}")


def _sglang_tokens(meta_info: JsonObject, key: str) -> tuple[list[Any], list[Any]]:
    """Split SGLang's [log-probability, id, text] triples into log-probabilities and ids."""
    triples = optional_list(meta_info, key)
    for triple in triples:
        if not isinstance(triple, list | tuple) or len(triple) < 2:
            raise InputError(f"each item of {key} must be [logprob, id, text], not {triple!r:.60}")
    return [triple[0] for triple in triples], [triple[1] for triple in triples]


def with_sglang_chunk(reply: JsonObject, chunk: JsonObject) -> OutputFields:
    """A chunk holds the whole reply so far, or in an incremental stream only what is new."""
    before = optional_object(reply, "meta_info")
    meta_info = dict(require_object("meta_info", chunk["meta_info"]))
    merged = {**reply, **chunk, "meta_info": meta_info}
    for key in ("input_token_logprobs", "prompt_tokens"):
        meta_info[key] = meta_info.get(key) or before.get(key)
    so_far, text = (str(one.get("text") or "") for one in (reply, chunk))
    ids = optional_list(chunk, "output_ids")
    triples = optional_list(meta_info, "output_token_logprobs")
    count = optional_count(meta_info, "completion_tokens")
    if count is not None and ("output_ids" in chunk or triples):
        is_incremental = max(len(ids), len(triples)) < count
    else:
        is_incremental = not text.startswith(so_far)
    if is_incremental:
        merged["text"] = so_far + text
        if "output_ids" in chunk:
            merged["output_ids"] = optional_list(reply, "output_ids") + ids
        meta_info["output_token_logprobs"] = (
            optional_list(before, "output_token_logprobs") + triples
        )
    return merged


def llama_cpp_row(reply: JsonObject) -> OutputFields:
    """The reply repeats the prompt's text, and states every setting that the server used."""
    name = "completion_probabilities"
    entries = require_objects(name, optional_list(reply, name))
    count = optional_count(reply, "tokens_predicted") or 0
    token_ids, logprobs = llama_cpp_tokens(entries, count) if entries else (None, None)
    listed = optional_list(reply, "tokens")
    return {
        "engine": "llama.cpp",
        "model": reply.get("model"),
        "prompt": reply.get("prompt") or None,
        "prompt_tokens": reply.get("tokens_evaluated"),
        "token_ids": token_ids or (listed if len(listed) == count else None),
        "text": reply["content"],
        "logprobs": logprobs,
        "finish_reason": _LLAMA_CPP_FINISHES.get(str(reply.get("stop_type"))),
        # The flag is also set if the output only ran into the end of the context.
        "truncated": reply.get("truncated") and reply.get("stop_type") != "limit",
        **_draft_counts(reply),
    }


def with_llama_cpp_chunk(reply: JsonObject, chunk: JsonObject) -> OutputFields:
    merged = {**reply, **chunk, "content": f"{reply.get('content', '')}{chunk['content']}"}
    if "prompt_progress" in chunk:  # Such a chunk has no token yet.
        return dict(reply)
    for key in ("tokens", "completion_probabilities"):
        merged[key] = optional_list(reply, key) + optional_list(chunk, key)
    return merged


def llama_cpp_tokens(
    entries: list[JsonObject], count: object
) -> tuple[list[Any] | None, list[Any] | None]:
    """Return the token ids and log-probabilities, or None for both if some tokens are missing.

    llama.cpp gives ids only within its log-probability entries, and may leave entries out. With
    speculation it reports a 0 with no alternatives where it has computed no log-probability.
    """
    if len(entries) != count:
        return None, None
    if "prob" in entries[0]:  # These are from after sampling, which makes a greedy token's 1.
        return column(entries, "id"), None
    logprobs = [
        logprob if logprob or entry.get("top_logprobs") else None
        for entry, logprob in zip(entries, column(entries, "logprob"), strict=True)
    ]
    return column(entries, "id"), logprobs


def column(entries: list[JsonObject], key: str) -> list[Any]:
    if not all(key in entry for entry in entries):
        raise InputError(f"each item of the log-probabilities must have the key {key!r}")
    return [entry[key] for entry in entries]
