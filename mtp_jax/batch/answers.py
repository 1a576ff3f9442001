"""The rows of the output. Users store them, so fields may be added but never changed."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtp_jax import LLM, Logprob, RequestOutput, SamplingParams
from mtp_jax.batch.asking import Asker
from mtp_jax.batch.job import Job, Row
from mtp_jax.batch.lines import json_lines
from mtp_jax.batch.tasks import Task, Work
from mtp_jax.errors import InputError
from mtp_jax.records.columns import PARAMETERS

_USED_UP = {"id", "sampling_params", *PARAMETERS}
_OURS = {
    *("sample_index", "text", "prompt_token_ids", "token_ids", "finish_reason", "later_turns"),
    *("top_logprobs", "prompt_top_logprobs", "error", "line"),
}


class Answerer:
    def __init__(self, llm: LLM, job: Job) -> None:
        self._asker = Asker(llm, job)

    def __call__(self, row: Row) -> Task:
        try:
            if row.fault:
                raise InputError(row.fault)
            given = self._asker.parameters(row)
            params = SamplingParams(**given)
            return _answered(row, given, params, (yield from self._asker.ask(row, params)))
        except (ValueError, RecursionError) as error:
            return _refused(row, str(error))


def _answered(
    row: Row, given: dict[str, Any], params: SamplingParams, samples: list[list[RequestOutput]]
) -> Work:
    stated = {name: getattr(params, name) for name in sorted(given.keys() - {"n", "seed"})}
    if params.logit_bias:  # JSON has no infinity, and no logit survives this.
        stated["logit_bias"] = {token: max(x, -1e30) for token, x in params.logit_bias.items()}
    columns = {name: x for name, x in row.columns.items() if name not in _USED_UP}
    if columns.get("prompt_token_ids") in (None, samples[0][0].prompt_token_ids):
        columns.pop("prompt_token_ids", None)
    kept = _renamed(columns)
    lines = []
    for index, (first, *later) in enumerate(samples):
        line = {"id": row.id, "sample_index": index, **kept, **_turn(first, params)}
        line["sampling_params"] = stated
        if later:
            line["later_turns"] = [_turn(result, params) for result in later]
        if error := next((x.outputs[0].error for x in (first, *later) if x.outputs[0].error), None):
            line |= {"line": row.line, "error": error}
        lines.append(line)
    return Work(
        json_lines(lines),
        rows=1,
        failed=any("error" in line for line in lines),
        cut_off=sum(any(x.outputs[0].finish_reason == "length" for x in one) for one in samples),
    )


def _refused(row: Row, cause: str) -> Work:
    columns = _renamed({name: x for name, x in row.columns.items() if name != "id"})
    try:
        lines = json_lines([{"id": row.id, **columns, "line": row.line, "error": cause}])
    except RecursionError:
        lines = json_lines([{"id": None, "line": row.line, "error": "it is nested too deeply"}])
    return Work(lines, rows=1, failed=1)


def _renamed(columns: Mapping[str, Any]) -> dict[str, Any]:
    """A column that has the name of one of ours is kept as `input_NAME`."""
    kept: dict[str, Any] = {}
    for name, value in columns.items():
        if name in _OURS:
            while name in columns or name in kept:
                name = f"input_{name}"
        kept[name] = value
    return kept


def _turn(result: RequestOutput, params: SamplingParams) -> dict[str, Any]:
    (out,) = result.outputs
    return {
        "text": out.text,
        "prompt_token_ids": result.prompt_token_ids,
        "token_ids": out.token_ids,
        "finish_reason": out.finish_reason,
        "seed": out.seed,
        **_scores("", out.token_ids, out.logprobs, params.logprobs),
        **_scores(
            "prompt_", result.prompt_token_ids, result.prompt_logprobs, params.prompt_logprobs
        ),
    }


def _scores(
    prefix: str,
    tokens: list[int],
    entries: Sequence[dict[int, Logprob] | None] | None,
    top: int | None,
) -> dict[str, Any]:
    if entries is None:
        return {}
    pairs = zip(tokens, entries, strict=False)  # An error cuts the prompt's short.
    scores: dict[str, Any] = {f"{prefix}logprobs": [x and x[token].logprob for token, x in pairs]}
    if top:
        scores[f"{prefix}top_logprobs"] = [x and _likeliest(x)[:top] for x in entries]
    return scores


def _likeliest(entry: dict[int, Logprob]) -> list[dict[str, Any]]:
    order = sorted(entry, key=lambda token: entry[token].rank)
    return [{"token_id": token, "logprob": entry[token].logprob} for token in order]
