"""Writes a report as one self-contained HTML page, which has no script and loads nothing."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from mtp_jax.oracle.report.contents import (
    Report,
    describe_origin,
    describe_parameters,
    explain,
    token_text,
)
from mtp_jax.oracle.verdict.decide import Judgement, OutputVerdict, Verdict
from mtp_jax.text.frontend import Frontend
from mtp_jax.text.inert import inert

_MAX_OUTPUTS = 12
_MAX_TOKENS = 1200
_TOKENS_BEFORE_FAULT = 400
_PROMPT_TOKENS = 60
_HISTOGRAM_BINS = 128


def write_page(file: Path, report: Report, judgement: Judgement, frontend: Frontend) -> None:
    """Write the page for `report`, which was built from `judgement`."""
    shown = []
    pairs = zip(report["sequences"], judgement.results, strict=True)
    worst_first = sorted(pairs, key=lambda pair: list(Verdict).index(pair[1].verdict))
    for sequence, result in worst_first[:_MAX_OUTPUTS]:
        details = {
            "explanation": explain(sequence),
            "prompt": _prompt_end(result.output.prompt, frontend),
            "spans": _token_spans(result, frontend),
        }
        shown.append(sequence | details)

    templates = Environment(
        loader=PackageLoader("mtp_jax.oracle.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: inert(value) if type(value) is str else value,
    )
    page = templates.get_template("page.html").render(
        report=report,
        origin=describe_origin(report),
        parameters=describe_parameters(judgement),
        diagnosis=list(map(str, judgement.diagnosis)),
        positions=_histogram(judgement.results),
        shown=shown,
    )
    file.write_text(page, encoding="utf-8")


def _prompt_end(prompt: list[int], frontend: Frontend) -> str:
    text = "".join(token_text(token, frontend) for token in prompt[-_PROMPT_TOKENS:])
    return f"…{text}" if len(prompt) > _PROMPT_TOKENS else text


def _token_spans(result: OutputVerdict, frontend: Frontend) -> list[dict[str, Any]]:
    """Return the text and the figures of the tokens around the first bad one."""
    if result.scored is None or result.tolerance is None:
        return []
    tokens = result.output.tokens
    first_bad = result.finding.position if result.finding else None
    start = max((first_bad or 0) - _TOKENS_BEFORE_FAULT, 0)
    return [
        {
            "at": position,
            "text": token_text(tokens[position], frontend),
            "top_token": token_text(int(result.scored.evidence.top_token[position]), frontend),
            "margin": float(result.scored.margin[position]),
            "tolerance": float(result.tolerance.soft[position]),
        }
        for position in range(start, min(start + _MAX_TOKENS, len(tokens)))
    ]


def _histogram(results: Sequence[OutputVerdict]) -> dict[str, Any]:
    """For each range of positions, return the share of tokens that exceed their tolerance."""
    wrong = [
        result.scored.margin > result.tolerance.soft
        for result in results
        if result.scored and result.tolerance
    ]
    if not wrong:
        return {"longest": 1, "shares": []}
    longest = max(map(len, wrong))
    positions = np.concatenate([np.arange(len(flags)) for flags in wrong])
    bins = positions // math.ceil(longest / _HISTOGRAM_BINS)
    shares = np.bincount(bins, np.concatenate(wrong)) / np.bincount(bins)
    return {"longest": longest, "shares": shares.tolist()}
