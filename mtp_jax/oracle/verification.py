"""`verify`, for Python and for the command."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError
from mtp_jax.oracle.judge import Judgement
from mtp_jax.oracle.oracle import Oracle
from mtp_jax.oracle.output import Output
from mtp_jax.oracle.records import Placed, read_records
from mtp_jax.oracle.report import Report, report
from mtp_jax.oracle.tolerance import MIN_BASELINE_TOKENS

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


def verify(
    outputs: Source,
    model: str | os.PathLike[str] | None = None,
    *,
    engine_dtype: str = "bfloat16",
    baseline: Source | None = None,
    requests: Source | None = None,
    prompt: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Judge another engine's outputs. The result is what `mtp-jax verify --json` writes.

    Args:
        outputs: A file, or its records: rows of token ids or text, or saved replies.
        model: A folder or a hub id. The default is the demo.
        engine_dtype: What the other engine computes in: "bfloat16", "float16", "float32" or "fp8".
        baseline: The same engine's outputs with speculation off, for any other quantisation.
        requests: The input of an OpenAI batch, of which `outputs` is the result.
        prompt: The user's message, for records that have no prompt.
        settings: Sampling parameters, for records that lack them; and options of `LLM`.
    """
    options = {x.name: settings.pop(x.name) for x in fields(Options) if x.name in settings}
    oracle = Oracle(options | {"model": model}, engine_dtype, settings, prompt)
    return examine(oracle, outputs, baseline, requests, plain=prompt is not None)[1]


def examine(
    oracle: Oracle, source: Source, baseline: Source | None, requests: Source | None, *, plain: bool
) -> tuple[Judgement, Report]:
    asked = [] if requests is None else _records(requests, "requests")
    outputs, errors = oracle.reader.outputs([*asked, *_records(source, "outputs", plain)])
    if not outputs:
        name = source if isinstance(source, str | os.PathLike) else "the input"
        raise InputError(errors[0] if errors else f"{name} holds no output")
    judgement = oracle.judge(outputs, read_baseline(oracle, baseline, asked))
    warnings = [f"{len(errors)} records were left out; {error}" for error in errors[:1]]
    return judgement, report(oracle, judgement, warnings)


def read_baseline(
    oracle: Oracle, source: Source | None, asked: Iterable[Placed] = ()
) -> list[Output]:
    if source is None:
        return []
    outputs, _ = oracle.reader.outputs([*asked, *_records(source, "baseline")])
    if (count := sum(len(x.tokens) for x in outputs)) < MIN_BASELINE_TOKENS:
        raise InputError(f"a baseline needs {MIN_BASELINE_TOKENS} tokens, and this has {count}")
    return outputs


def _records(source: Source, name: str, plain: bool = False) -> list[Placed]:
    if isinstance(source, str | os.PathLike):
        return read_records(Path(source), may_be_plain=plain)
    if not isinstance(source, Iterable):
        raise InputError(f"{name} must be a file or a list of dicts, not {source!r:.60}")
    records = [source] if isinstance(source, Mapping) else source
    return [(f"{name}[{index}]", record) for index, record in enumerate(records)]
