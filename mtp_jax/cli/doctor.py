"""`mtp-jax doctor`: what to run first on a GPU."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from mtp_jax.cli.flags import JsonFile, imported, with_engine_flags, write_json
from mtp_jax.cli.terminal import console, inert
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, require_choice
from mtp_jax.tools.doctor.result import Result
from mtp_jax.tools.doctor.run import CHECKS, OF_A_CHECKPOINT, Request, plan_in_a_child, results_of


# Making a drafter may start JAX, which only the children may do.
@partial(with_engine_flags, as_text=["drafter"])
def doctor(
    engine: dict[str, Any],
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="CHECK", help=f"Run only these; repeatable. {', '.join(CHECKS)}."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, max=64, help="Processes at once. Default: as many as fit the machine."),
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Check the promise, the kernels and, with --model, a checkpoint. Exits with 1 on a fault."""
    make_drafter = (
        partial(imported, "drafter", engine.pop("drafter")) if "drafter" in engine else None
    )
    Options(**engine)
    checks = _checks(only, "model" in engine)
    with console(stderr=True).status("Looking at the machine"):
        plan = plan_in_a_child(Request(engine, checks, jobs, make_drafter))

    console().print(f"{plan.about['device']}, jax {plan.about['jax']}")
    results: list[Result] = []
    _save(json_file, plan.about, results, complete=False)
    for result in results_of(plan):
        results.append(result)
        _save(json_file, plan.about, results, complete=False)
        console().print(
            inert(f"{result.status:8} {result.check:10} {result.subject}: {result.detail}")
        )
    _save(json_file, plan.about, results, complete=True)
    failed = sum(result.status == "FAILED" for result in results)
    console().print(f"{failed} of {len(results)} checks failed." if failed else "Nothing failed.")
    if failed:
        raise typer.Exit(1)


def _checks(only: list[str] | None, has_model: bool) -> frozenset[str]:
    if not only:
        return frozenset(CHECKS)
    names = [name.strip() for text in only for name in text.split(",")]
    for name in names:
        require_choice("--only", name, CHECKS)
        if name in OF_A_CHECKPOINT and not has_model:
            raise InputError(f"--only {name} checks a checkpoint, so it needs --model")
    return frozenset(names)


def _save(file: Path | None, about: dict[str, str], results: list[Result], complete: bool) -> None:
    """A run that is cut off leaves the results so far. A pipe gets only the finished report."""
    ok = complete and all(result.status != "FAILED" for result in results)
    report = about | {"ok": ok, "complete": complete, "results": list(map(asdict, results))}
    if complete or (file and (file.is_file() or not file.exists())):
        write_json(file, report)
