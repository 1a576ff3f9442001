"""One self-contained page for a bug report. It has no script, and loads nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from mtp_jax.oracle.judge import VERDICTS, Ruling
from mtp_jax.oracle.report import Report, spelled
from mtp_jax.text.frontend import Frontend
from mtp_jax.text.inert import inert

_SHOWN = 12
_BEFORE = 400
_TOKENS = 1200
_PROMPT = 60
_BINS = 128


def write_page(file: Path, report: Report, rulings: Sequence[Ruling], frontend: Frontend) -> None:
    """There is a ruling for each of the report's sequences."""
    templates = Environment(
        loader=PackageLoader("mtp_jax.oracle", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: inert(value) if type(value) is str else value,
    )
    pairs = zip(report["sequences"], rulings, strict=True)
    worst = sorted(pairs, key=lambda pair: VERDICTS.index(pair[1].verdict))[:_SHOWN]
    page = templates.get_template("page.html").render(
        report=report,
        positions=_by_position(rulings),
        shown=[about | _text(ruling, frontend) for about, ruling in worst],
    )
    file.write_text(page, encoding="utf-8")


def _text(ruling: Ruling, frontend: Frontend) -> dict[str, Any]:
    """The end of the prompt, and the tokens around the first bad one."""
    output = ruling.output
    case = ruling.case
    tolerance = ruling.tolerance
    start = max(((ruling.finding and ruling.finding.at) or 0) - _BEFORE, 0)
    prompt = "".join(spelled(token, frontend) for token in output.prompt[-_PROMPT:])
    spans = [
        {
            "at": at,
            "text": spelled(output.tokens[at], frontend),
            "best": spelled(int(case.evidence.best[at]), frontend),
            "margin": float(case.margin[at]),
            "tolerance": float(tolerance.usual[at]),
        }
        for at in range(start, min(start + _TOKENS, len(output.tokens)))
        if case and tolerance
    ]
    return {"prompt": "…" * (len(output.prompt) > _PROMPT) + prompt, "spans": spans}


def _by_position(rulings: Sequence[Ruling]) -> dict[str, Any]:
    """For each stretch of positions, the share of tokens there that are beyond rounding."""
    wrong = [x.case.margin > x.tolerance.usual for x in rulings if x.case and x.tolerance]
    longest = max(map(len, wrong), default=1)
    bins = np.concatenate([[], *(np.arange(len(x)) for x in wrong)]) // -(-longest // _BINS)
    counts = np.bincount(bins.astype(int))
    shares = np.bincount(bins.astype(int), np.concatenate([[], *wrong])) / counts
    return {"longest": longest, "shares": shares.tolist()}
