"""Scores rows without generating, with one line of output for each.

Users store these lines, so a field may be added but never changed.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32

from mtp_jax.batch.answers import refusal, without_clashes
from mtp_jax.batch.job import Job
from mtp_jax.batch.results import Results, json_lines
from mtp_jax.engine.kernel_selection import describe_kernels
from mtp_jax.errors import InputError
from mtp_jax.llm import LLM, engine_of
from mtp_jax.records.prompts import chat_in, prompt_column
from mtp_jax.records.requests import RequestBuilder
from mtp_jax.records.rows import Row

_ROWS_AT_ONCE = 64
_SCORES = "prompt_logprobs", "logprobs", "cumulative_logprob"


class _Tokens(NamedTuple):
    prompt: list[int]
    answer: list[int] | None

    @property
    def whole(self) -> list[int]:
        return self.prompt + (self.answer or [])


class RowScorer:
    def __init__(self, llm: LLM, job: Job) -> None:
        self._llm = llm
        self._engine = engine_of(llm)
        self._builder = RequestBuilder(llm, job.options)
        self._column = job.options.prompt_column

    def results(self, rows: Iterable[Row]) -> Iterator[Results]:
        kernels = frozenset({describe_kernels(self._engine.setup.kernels)})
        remaining = iter(rows)
        while chunk := [
            (row, self._tokens_or_fault(row)) for row in islice(remaining, _ROWS_AT_ONCE)
        ]:
            with self._engine.scoring() as scorer:
                good = [tokens.whole for _, tokens in chunk if isinstance(tokens, _Tokens)]
                scores = iter(list(scorer.logprobs(good)))
            results = Results(kernels=kernels)
            for row, tokens in chunk:
                if isinstance(tokens, str):
                    results.add(refusal(row, tokens))
                else:
                    results.add(_scored(row, tokens, next(scores)))
            yield results

    def _tokens_or_fault(self, row: Row) -> _Tokens | str:
        try:
            return row.fault or self._tokens(row)
        except InputError as error:
            return str(error)

    def _tokens(self, row: Row) -> _Tokens:
        frontend = self._engine.frontend
        limit = self._llm.max_model_len
        name = prompt_column(row.columns, self._column)
        chat = chat_in(row.columns[name], answered=True)
        last = chat[-1] if isinstance(chat, list) and chat else None
        if isinstance(last, dict) and last.get("role") == "assistant":
            prompt = self._builder.chat_prompt(row, chat, add_generation_prompt=False)
        else:
            prompt, turns = self._builder.first_prompt(row)
            if len(turns) > 1:
                raise InputError("later turns cannot be scored, since the earlier have no answers")
        answer = None
        if row.columns.get("token_ids") is not None:
            answer = frontend.check_ids(row.columns["token_ids"])
        elif (text := row.columns.get("completion")) is not None:
            if not isinstance(text, str):
                raise InputError(f"a completion must be text, not {text!r:.60}")
            answer = self._llm.tokenize(text, add_special_tokens=False)
        tokens = _Tokens(frontend.read_prompt(prompt, limit)[1], answer)
        if len(tokens.whole) > limit:
            raise InputError(f"it has {len(tokens.whole)} tokens, more than max_model_len={limit}")
        return tokens


def _scored(row: Row, tokens: _Tokens, logprobs: Float32[np.ndarray, " T"]) -> Results:
    if np.isnan(logprobs[1:]).any():
        return refusal(row, "the logits are NaN or infinite")
    values = [None, *logprobs[1:].tolist()]
    split = len(tokens.prompt)
    fields: dict[str, Any] = {"prompt_token_ids": tokens.prompt, "prompt_logprobs": values[:split]}
    if tokens.answer is not None:
        fields |= {"token_ids": tokens.answer, "logprobs": values[split:]}
    total = sum(logprobs[1 if tokens.answer is None else split :].tolist())
    same = {"id", *(key for key in fields if row.columns.get(key) in (None, fields[key]))}
    columns = {key: value for key, value in row.columns.items() if key not in same}
    copied = without_clashes(columns, {*fields, *_SCORES, "error", "line"})
    line = {"id": row.id, **copied, **fields, "cumulative_logprob": total}
    return Results(json_lines([line]), rows=1, tokens=len(values))
