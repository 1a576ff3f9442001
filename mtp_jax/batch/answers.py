"""Answers an ordinary row, with one line of output for each of its samples.

Users store these lines, so a field may be added but never changed.
"""

from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from mtp_jax.batch.job import Job
from mtp_jax.batch.results import Results, json_lines
from mtp_jax.batch.tasks import Prompts, Task
from mtp_jax.engine.outputs import Logprob, RequestOutput
from mtp_jax.engine.request import sample_seed
from mtp_jax.errors import InputError
from mtp_jax.llm import LLM
from mtp_jax.records.columns import PARAMETERS
from mtp_jax.records.requests import RequestBuilder, message
from mtp_jax.records.rows import Row
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.sampling.structured import stated_fields
from mtp_jax.text.reply import ReplyParser
from mtp_jax.utils.json_fields import nesting_depth

Turns = list[RequestOutput]
"""One sample's answer in each turn. Each item has exactly one output."""

# The input's other columns are copied to the output.
_CONSUMED_COLUMNS = {"id", "sampling_params", *PARAMETERS}
_OUTPUT_FIELDS = {
    "sample_index",
    "text",
    "prompt_token_ids",
    "token_ids",
    "finish_reason",
    "parsed_reply",
    "later_turns",
    "top_logprobs",
    "prompt_top_logprobs",
    "error",
    "line",
}
_SUSPICIOUS_DEPTH = 100
_TOO_DEEP = "it is nested too deeply"


def generate_turns(
    builder: RequestBuilder, row: Row, params: SamplingParams
) -> Generator[Prompts, list[RequestOutput], list[Turns]]:
    """Make one request for the first turn, and one for each sample in each later turn."""
    prompt, questions = builder.first_prompt(row)
    (first,) = yield [(prompt, params)]
    samples = [[replace(first, outputs=[output])] for output in first.outputs]
    for turn in range(1, len(questions)):
        prompts: Prompts = []
        for answers in samples:
            # Samples count up from 0, so turns count down, and never share a seed with a sample.
            seed = sample_seed(answers[0].outputs[0].seed, 2**64 - turn)
            prompt = builder.chat_prompt(row, _conversation(questions, answers))
            prompts.append((prompt, replace(params, n=1, seed=seed)))
        results = yield prompts
        for answers, result in zip(samples, results, strict=True):
            answers.append(result)
    return samples


def _conversation(questions: list[str], answers: Turns) -> list[dict[str, str]]:
    """Return the chat so far and its next question. As in any chat, reasoning is not sent back."""
    messages = []
    for question, answer in zip(questions, answers, strict=False):
        reply = ReplyParser(answer.prompt).feed(answer.outputs[0].text, last=True)
        messages.append(message("user", question))
        messages.append(message("assistant", reply.content))
    messages.append(message("user", questions[len(answers)]))
    return messages


class Answerer:
    def __init__(self, llm: LLM, job: Job) -> None:
        self._builder = RequestBuilder(llm, job.options)

    def task(self, row: Row) -> Task:
        """A mistake in the row becomes its error line. Any other exception ends the run."""
        try:
            return (yield from self._answer(row))
        except RecursionError:
            if nesting_depth(row.columns) < _SUSPICIOUS_DEPTH:
                raise  # The row cannot be the cause.
            line = {"id": None, "seed": row.seed, "line": row.line, "error": _TOO_DEEP}
            return Results(json_lines([line]), rows=1, failed=1)

    def _answer(self, row: Row) -> Task:
        if row.fault:
            return refusal(row, row.fault)
        try:
            arguments = self._builder.parameters(row)
            params = SamplingParams(**arguments)
            samples = yield from generate_turns(self._builder, row, params)
            samples = [[self._with_reply(row, turn) for turn in turns] for turns in samples]
        except InputError as error:
            return refusal(row, str(error))
        return _answer_lines(row, arguments, params, samples)

    def _with_reply(self, row: Row, result: RequestOutput) -> RequestOutput:
        (output,) = result.outputs
        parser = self._builder.parser(row, result.prompt)
        reply = parser.feed(output.text, last=True) if parser else None
        return replace(result, outputs=[replace(output, reply=reply)])


def _answer_lines(
    row: Row, given: Iterable[str], params: SamplingParams, samples: list[Turns]
) -> Results:
    """`given` names the parameters that the row, a flag or the generation config has set."""
    stated = {name: getattr(params, name) for name in sorted(set(given) - {"n", "seed"})}
    if params.logit_bias:  # JSON has no infinity, and a bias of -1e30 bans a token just as well.
        stated["logit_bias"] = {token: max(x, -1e30) for token, x in params.logit_bias.items()}
    if params.structured_outputs:
        stated["structured_outputs"] = stated_fields(params.structured_outputs)
    columns = {name: x for name, x in row.columns.items() if name not in _CONSUMED_COLUMNS}
    if columns.get("prompt_token_ids") in (None, samples[0][0].prompt_token_ids):
        columns.pop("prompt_token_ids", None)
    copied = without_clashes(columns)

    lines = []
    cut_off = 0
    for index, turns in enumerate(samples):
        line = {"id": row.id, "sample_index": index, **copied, **_turn_fields(turns[0], params)}
        line["sampling_params"] = stated
        if len(turns) > 1:
            line["later_turns"] = [_turn_fields(turn, params) for turn in turns[1:]]
        outputs = [turn.outputs[0] for turn in turns]
        if errors := [output.error for output in outputs if output.error]:
            line["line"] = row.line
            line["error"] = errors[0]
        if any(output.finish_reason == "length" for output in outputs):
            cut_off += 1
        lines.append(line)
    failed = any("error" in line for line in lines)
    return Results(json_lines(lines), rows=1, failed=int(failed), cut_off=cut_off)


def refusal(row: Row, cause: str) -> Results:
    """It has an integer seed too. Otherwise pandas reads all seeds as floats, and rounds them."""
    columns = without_clashes({name: x for name, x in row.columns.items() if name != "id"})
    seed = columns.pop("seed", None)
    if type(seed) is not int or not -(2**63) <= seed < 2**63:
        columns |= {} if seed is None else {"input_seed": seed}
        seed = row.seed
    line = {"id": row.id, **columns, "seed": seed, "line": row.line, "error": cause}
    return Results(json_lines([line]), rows=1, failed=1)


def without_clashes(
    columns: Mapping[str, Any], fields: Collection[str] = _OUTPUT_FIELDS
) -> dict[str, Any]:
    """Rename to `input_NAME` each column that has the name of one of the output's fields."""
    renamed: dict[str, Any] = {}
    for name, value in columns.items():
        if name in fields:
            while name in columns or name in renamed:
                name = f"input_{name}"
        renamed[name] = value
    return renamed


def _turn_fields(result: RequestOutput, params: SamplingParams) -> dict[str, Any]:
    (output,) = result.outputs
    prompt = result.prompt_token_ids
    return {
        "text": output.text,
        "prompt_token_ids": prompt,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
        "seed": output.seed,
        **({"parsed_reply": asdict(output.reply)} if output.reply else {}),
        **_logprob_fields("", output.token_ids, output.logprobs, params.logprobs),
        **_logprob_fields("prompt_", prompt, result.prompt_logprobs, params.prompt_logprobs),
    }


def _logprob_fields(
    prefix: str,
    tokens: list[int],
    entries: Sequence[dict[int, Logprob] | None] | None,
    top_k: int | None,
) -> dict[str, Any]:
    """The entry of a prompt's first token is None, which is written as null."""
    if entries is None:
        return {}
    pairs = zip(tokens, entries, strict=False)  # After an error, a prompt has too few entries.
    fields: dict[str, Any] = {
        f"{prefix}logprobs": [entry and entry[token].logprob for token, entry in pairs]
    }
    if top_k:
        fields[f"{prefix}top_logprobs"] = [entry and _top_k(entry, top_k) for entry in entries]
    return fields


def _top_k(entry: dict[int, Logprob], k: int) -> list[dict[str, Any]]:
    tokens = sorted(entry, key=lambda token: entry[token].rank)
    return [{"token_id": token, "logprob": entry[token].logprob} for token in tokens[:k]]
