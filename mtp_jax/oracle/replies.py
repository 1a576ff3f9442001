"""The replies of vLLM, SGLang and llama.cpp, whole or streamed, as rows of our own form."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mtp_jax.errors import InputError

Row = dict[str, Any]


def rows_of(reply: Mapping[str, Any]) -> Iterator[Row]:
    """One for each choice. What the reply does not hold is None."""
    if "meta_info" in reply:
        yield _native(reply, reply["meta_info"])
        return
    for choice in reply["choices"]:
        message = choice.get("message") or {}
        scores = choice.get("logprobs") or {}
        entries = scores.get("content") or []
        ids = _first(choice, "token_ids", "response_token_ids")
        logprobs = scores.get("token_logprobs") or [entry["logprob"] for entry in entries] or None
        if ids is None and entries and "id" in entries[0]:
            ids, logprobs = _from_llama(entries, reply)
        counted = (reply.get("usage") or {}).get("completion_tokens") or 0
        if ids and len(reply["choices"]) == 1 and counted > len(ids) + 1:  # An end token aside.
            raise InputError(f"it has {len(ids)} token ids, but its usage counts {counted}")
        parsed = _first(message, "reasoning", "reasoning_content") or message.get("tool_calls")
        name = reply.get("id")
        several = len(reply["choices"]) > 1
        yield {
            "id": f"{name}/{choice.get('index')}" if several and name is not None else name,
            "prompt_token_ids": choice.get("prompt_token_ids") or reply.get("prompt_token_ids"),
            "token_ids": ids,
            "text": None if parsed else choice.get("text", message.get("content")),
            "logprobs": logprobs,
            "finish_reason": choice.get("finish_reason"),
        }


def events(lines: Iterable[str]) -> Iterator[Any]:
    """The chunks of a stream of server-sent events."""
    for line in lines:
        if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
            yield json.loads(data)


def joined(chunks: Iterable[Mapping[str, Any]]) -> list[Row]:
    """The replies that the chunks of one or more streams add up to."""
    replies: dict[Any, Row] = {}
    for chunk in chunks:
        if chunk.get("error"):
            raise InputError(f"the stream ends in an error: {chunk['error']!s:.200}")
        if "meta_info" in chunk:  # Each chunk of SGLang's own route holds the whole reply so far.
            replies[chunk["meta_info"].get("id")] = dict(chunk)
            continue
        reply = replies.setdefault(chunk.get("id"), {"choices": []})
        reply |= {key: x for key, x in chunk.items() if key != "choices" and x is not None}
        for piece in chunk["choices"]:
            index = piece.get("index", 0)
            choice = next((x for x in reply["choices"] if x["index"] == index), None)
            if choice is None:
                reply["choices"].append(choice := {"index": index})
            _extend(choice, {"message" if k == "delta" else k: v for k, v in piece.items()})
    return list(replies.values())


def _extend(whole: Row, piece: Mapping[str, Any]) -> None:
    for key, value in piece.items():
        if isinstance(value, Mapping):
            _extend(whole.setdefault(key, {}), value)
        elif key in whole and key != "prompt_token_ids" and isinstance(value, str | list):
            whole[key] += value
        elif value is not None:
            whole[key] = value


def _from_llama(entries: list[Row], reply: Mapping[str, Any]) -> tuple[Any, Any]:
    """llama.cpp has ids only among its log-probabilities, from which it may leave tokens out.

    With speculation it puts a bare 0 where it has computed none.
    """
    if len(entries) != (reply.get("timings") or {}).get("predicted_n", len(entries)):
        return None, None
    logprobs = [x["logprob"] if x["logprob"] or x.get("top_logprobs") else None for x in entries]
    return [x["id"] for x in entries], logprobs


def _native(reply: Mapping[str, Any], about: Mapping[str, Any]) -> Row:
    """SGLang's `/generate`, whose scored tokens are triples: log-probability, id, text."""
    before, after = (about.get(f"{side}_token_logprobs") or [] for side in ("input", "output"))
    whole_prompt = before and len(before) == about.get("prompt_tokens", len(before))
    return {
        "id": about.get("id"),
        "prompt_token_ids": [entry[1] for entry in before] if whole_prompt else None,
        "token_ids": [entry[1] for entry in after] or reply.get("output_ids"),
        "text": reply.get("text"),
        "logprobs": [entry[0] for entry in after] or None,
        "finish_reason": (about.get("finish_reason") or {}).get("type"),
    }


def _first(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)
