"""Reads the prompts on which a drafter is measured."""

from dataclasses import dataclass, replace
from typing import Any

from mtp_jax.errors import InputError, located
from mtp_jax.llm import LLM, engine_of
from mtp_jax.records.layout import Layout
from mtp_jax.records.requests import RequestBuilder
from mtp_jax.records.rows import Row, RowOptions, read_rows
from mtp_jax.sampling.params import SamplingParams
from mtp_jax.text.frontend import Prompt


@dataclass(frozen=True)
class Example:
    """A prompt with its sampling parameters, and the category under which it is reported."""

    category: str | None
    prompt: Prompt
    params: SamplingParams
    id: Any = None

    def at_temperature(self, temperature: float) -> "Example":
        return replace(self, params=replace(self.params, temperature=temperature))


def read_examples(
    llm: LLM, layout: Layout, options: RowOptions, total_rows: int, limit: int
) -> list[Example]:
    """Read up to `limit` rows, spread evenly over the file. Only a row's first turn is used.

    Raises:
        InputError: One of those rows is malformed, or the engine would refuse it.
    """
    builder = RequestBuilder(llm, options)
    count = min(limit, total_rows)
    chosen = {index * total_rows // count for index in range(count)}
    examples = []
    for index, row in enumerate(read_rows(layout, options)):
        if index not in chosen:
            continue
        with located(f"{layout.source}, line {row.line}"):
            example = _example(builder, row)
            # Making a request validates it, so a bad row is refused before anything is timed.
            engine_of(llm).new_request("", example.prompt, example.params)
        examples.append(example)
    return examples


def _example(builder: RequestBuilder, row: Row) -> Example:
    if row.fault:
        raise InputError(row.fault)
    body = row.columns.get("body")
    if isinstance(body, dict):  # The row is a request of OpenAI's Batch API.
        row = replace(row, columns=body)
    params = SamplingParams(**builder.parameters(row))
    params = replace(params, n=1, trace=True, logprobs=None, prompt_logprobs=None)
    prompt, _ = builder.first_prompt(row)
    category = row.columns.get("category")
    return Example(None if category in (None, "") else str(category), prompt, params, row.id)
