"""`mtp-jax doctor`: check an installation. It is the first thing to run on a new GPU."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from mtp_jax.cli.flags import JsonFile, imported, with_engine_flags, write_json
from mtp_jax.cli.terminal import console
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, require_choice
from mtp_jax.text.inert import inert
from mtp_jax.tools.doctor.result import Result
from mtp_jax.tools.doctor.run import (
    CHECKPOINT_CHECKS,
    CHECKS,
    DEFAULT_CHECKS,
    Settings,
    plan_in_worker,
    run_plan,
)


# Making a drafter may start JAX, which only the workers may do, so --drafter stays text here.
@partial(with_engine_flags, as_text=["drafter"])
def doctor(
    engine: dict[str, Any],
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CHECK",
            help=f"Run only this check. The flag can be repeated. Checks: {', '.join(CHECKS)}.",
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1, max=64, help="The number of worker processes. Default: as many as fit."
        ),
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Check reproducibility, the kernels and, with --model, a checkpoint. Exit 1 on failure."""
    make_drafter = None
    if "drafter" in engine:
        make_drafter = partial(imported, "drafter", engine.pop("drafter"))
    Options(**engine)  # This refuses a bad option before any process is started.
    checks = _checks(only, "model" in engine)
    with console(stderr=True).status("Looking at the machine"):
        plan = plan_in_worker(Settings(engine, checks, jobs, make_drafter))

    console().print(f"{plan.about['device']}, jax {plan.about['jax']}")
    results: list[Result] = []
    _save(json_file, plan.about, results, complete=False)
    for result in run_plan(plan):
        results.append(result)
        _save(json_file, plan.about, results, complete=False)
        _show(result)
    _save(json_file, plan.about, results, complete=True)
    failed = sum(result.status == "FAILED" for result in results)
    console().print(f"{failed} of {len(results)} checks failed." if failed else "Nothing failed.")
    if failed:
        raise typer.Exit(1)


def _checks(only: list[str] | None, has_model: bool) -> frozenset[str]:
    if not only:
        return DEFAULT_CHECKS
    names = [name.strip() for text in only for name in text.split(",")]
    for name in names:
        require_choice("--only", name, CHECKS)
        if name in CHECKPOINT_CHECKS and not has_model:
            raise InputError(f"--only {name} checks a checkpoint, so it needs --model")
    return frozenset(names)


def _show(result: Result) -> None:
    line = f"{result.status:8} {result.check:10} {result.subject}: {result.detail}"
    console().print(inert(line))
    if result.log:
        console(stderr=True).print(inert(result.log.rstrip()))


def _save(file: Path | None, about: dict[str, str], results: list[Result], complete: bool) -> None:
    """Write the report so far, so that a run that is cut off leaves its results behind."""
    if file is None:
        return
    can_be_rewritten = file.is_file() or not file.exists()
    if not complete and not can_be_rewritten:  # A pipe gets only the finished report.
        return
    report = {
        **about,
        "ok": complete and all(result.status != "FAILED" for result in results),
        "complete": complete,
        "results": [asdict(result) for result in results],
    }
    write_json(file, report)
