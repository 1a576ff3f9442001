"""The public `verify` function, and the part of it that the command shares."""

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
from mtp_jax.oracle.records import LocatedRecord, read_records
from mtp_jax.oracle.report import Report, build_report
from mtp_jax.oracle.summary import counted
from mtp_jax.oracle.tolerance import MIN_BASELINE_TOKENS

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


def verify(
    outputs: Source,
    model: str | os.PathLike[str] | None = None,
    *,
    engine_dtype: str = "auto",
    engine: str | None = None,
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
            "auto" is "fp8" for an FP8 checkpoint, and otherwise "bfloat16".
        engine: The other engine's name, such as "llama.cpp", for records that do not show it.
        baseline: The same engine's outputs with speculation off, which calibrate the tolerances
            for any other quantisation.
        requests: The input of an OpenAI batch, if `outputs` is the result of one.
        prompt: The user's message, for records that have no prompt.
        settings: Options of `LLM`, and sampling parameters for records that lack them.
    """
    option_names = [field.name for field in fields(Options)]
    options = {name: value for name, value in settings.items() if name in option_names}
    sampling = {name: value for name, value in settings.items() if name not in option_names}
    oracle = Oracle(options | {"model": model}, engine_dtype, sampling, prompt, engine)
    _, report = examine(oracle, outputs, baseline, requests, may_be_plain=prompt is not None)
    return report


def examine(
    oracle: Oracle,
    source: Source,
    baseline: Source | None,
    requests: Source | None,
    *,
    may_be_plain: bool,
) -> tuple[Judgement, Report]:
    """Read and judge the outputs. With `may_be_plain`, a file of plain text is one output."""
    request_records = [] if requests is None else _records(requests, "requests")
    output_records = _records(source, "outputs", may_be_plain=may_be_plain)
    outputs, errors = oracle.reader.outputs([*request_records, *output_records])
    if not outputs:
        name = source if isinstance(source, str | os.PathLike) else "the input"
        raise InputError(errors[0] if errors else f"{name} holds no output")
    judgement = oracle.judge(outputs, read_baseline(oracle, baseline, request_records))
    warnings = []
    if errors:
        warnings.append(f"Skipped {counted(len(errors), 'record')}. For example, {errors[0]}")
    return judgement, build_report(oracle, judgement, warnings)


def read_baseline(
    oracle: Oracle, source: Source | None, requests: Iterable[LocatedRecord] = ()
) -> list[Output]:
    """Read the outputs that the same engine gave with speculation off, if there are any."""
    if source is None:
        return []
    outputs, _ = oracle.reader.outputs([*requests, *_records(source, "baseline")])
    count = sum(len(output.tokens) for output in outputs)
    if count < MIN_BASELINE_TOKENS:
        raise InputError(f"a baseline needs {MIN_BASELINE_TOKENS} tokens, and this has {count}")
    return outputs


def _records(source: Source, name: str, *, may_be_plain: bool = False) -> list[LocatedRecord]:
    if isinstance(source, str | os.PathLike):
        return read_records(Path(source), may_be_plain=may_be_plain)
    if not isinstance(source, Iterable):
        raise InputError(f"{name} must be a file or a list of dicts, not {source!r:.60}")
    records = [source] if isinstance(source, Mapping) else source
    return [(f"{name}[{index}]", record) for index, record in enumerate(records)]
