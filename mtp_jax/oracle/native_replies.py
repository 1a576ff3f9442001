"""The replies of SGLang's `/generate` and of llama.cpp's `/completion`, whole or streamed."""

from typing import Any

from mtp_jax.errors import InputError
from mtp_jax.utils.json_fields import (
    JsonObject,
    optional_count,
    optional_list,
    optional_object,
    require_object,
    require_objects,
)

OutputFields = dict[str, Any]
"""One output in the format that `verify` documents: `prompt_token_ids`, `token_ids` and so on."""

_LLAMA_CPP_FINISHES = {"eos": "stop", "word": "stop", "limit": "length"}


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
        "prompt": reply.get("prompt") or None,
        "prompt_tokens": reply.get("tokens_evaluated"),
        "token_ids": token_ids or (listed if len(listed) == count else None),
        "text": reply["content"],
        "logprobs": logprobs,
        "finish_reason": _LLAMA_CPP_FINISHES.get(str(reply.get("stop_type"))),
        # The flag is also set if the output only ran into the end of the context.
        "truncated": reply.get("truncated") and reply.get("stop_type") != "limit",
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
