"""What `verify` and `sweep` share: flags, and how a report is shown and written."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from mtp_jax.cli.flags import output_file, write_json
from mtp_jax.cli.terminal import console, say
from mtp_jax.oracle.imitation import PRECISIONS
from mtp_jax.oracle.judge import Judgement
from mtp_jax.oracle.oracle import Oracle
from mtp_jax.oracle.page import write_page
from mtp_jax.oracle.report import EXIT_CODES, Report
from mtp_jax.text.inert import inert

EngineDtype = Annotated[
    str, typer.Option(help=f"What the other engine computes in: {', '.join(PRECISIONS)}.")
]
Baseline = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        help="Its outputs with speculation off, to calibrate on any other quantisation.",
    ),
]
HtmlFile = Annotated[Path | None, output_file("--html", "Write a page for a bug report here.")]
_COLOURS = {0: "green", 1: "red", 3: "yellow"}


def show_sequences(report: Report, most: int, *, only_failed: bool) -> None:
    for group in report["parameters"]:
        _line(f"{group['sequences']} with {group['values']} (from the {group['source']})")
    urgency = {1: 0, 3: 1, 0: 2}
    sequences = [x for x in report["sequences"] if x["verdict"] == "corrupted" or not only_failed]
    sequences.sort(key=lambda x: (urgency[EXIT_CODES[x["verdict"]]], not x["loop"]))
    for x in sequences[:most]:
        place = "" if x["first_bad_token"] is None else f" at token {x['first_bad_token']}"
        if x["expected"] not in (None, x["token"]):
            place += f", {x['text']!r} where the model has {x['expected_text']!r}"
        _line(f"{x['id']}: {x['verdict']}{place}: {x['reason']}")
        if x["loop"]:
            _line(x["loop"]["reason"], indent=2)
    if len(sequences) > most:
        _line(f"and {len(sequences) - most} more, which --json lists")


def conclude(
    report: Report,
    judgement: Judgement,
    oracle: Oracle,
    json_file: Path | None,
    html_file: Path | None,
) -> NoReturn:
    for warning in report["warnings"]:
        say("warning", warning)
    for finding in report.get("findings", ()):
        _line(finding)
    code = EXIT_CODES[report["verdict"]]
    _line(f"Verdict: {report['verdict']}. {report['summary']}.", style=f"bold {_COLOURS[code]}")
    write_json(json_file, report)
    if html_file:
        write_page(html_file, report, judgement.rulings, oracle.reader.frontend)
    raise typer.Exit(code)


def _line(text: str, indent: int = 0, style: str | None = None) -> None:
    """Line breaks are spelled out, so that no id or error can pass for a line of ours."""
    console().print(" " * indent + inert(text).replace("\n", "\\n"), style=style)
