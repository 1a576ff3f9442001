"""`mtp-jax sweep`: find the traffic under which a server corrupts its output."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from mtp_jax.cli.flags import JsonFile, output_file, refuse_overwrite, with_engine_flags
from mtp_jax.cli.terminal import say, show_table
from mtp_jax.cli.verify import (
    Baseline,
    EngineDtype,
    EngineName,
    HtmlFile,
    conclude,
    show_sequences,
)
from mtp_jax.errors import InputError, require_real
from mtp_jax.oracle.report.contents import Report
from mtp_jax.oracle.sweep.sizes import MAX_CONCURRENCY, MAX_TOKENS, QUICK, Sizes
from mtp_jax.oracle.verify import Oracle, read_baseline

if TYPE_CHECKING:
    from mtp_jax.oracle.sweep.files import Replay, Trial
    from mtp_jax.utils.endpoint import Endpoint

_TRAFFIC = "Traffic"
_DEFAULTS = Sizes()


def _size(purpose: str, most: int = MAX_TOKENS) -> Any:
    return typer.Option(min=1, max=most, help=purpose, rich_help_panel=_TRAFFIC)


def _input(purpose: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, help=purpose, rich_help_panel=_TRAFFIC)


def _traffic(purpose: str, *spellings: str) -> Any:
    return typer.Option(*spellings, help=purpose, rich_help_panel=_TRAFFIC)


@with_engine_flags
def sweep(
    context: typer.Context,
    engine: dict[str, Any],
    target: Annotated[
        str,
        typer.Argument(metavar="URL", help="Your server's URL, or a file from --save to score."),
    ],
    engine_dtype: EngineDtype = "auto",
    engine_name: EngineName = None,
    baseline: Baseline = None,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    save: Annotated[Path | None, output_file("--save", "Keep the replies in this file.")] = None,
    score: Annotated[
        bool, typer.Option(help="With --no-score, only collect the replies, and load no weights.")
    ] = True,
    replay_out: Annotated[
        Path, output_file("--replay-out", "Write the smallest failing condition to this file.")
    ] = Path("mtp-jax-replay.json"),
    api_key: Annotated[
        str | None, typer.Option(envvar="VLLM_API_KEY", help="The server's API key.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model to ask for. The default is the server's first.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for each request.")] = 600,
    logprobs: Annotated[bool, typer.Option(help="Check log-probabilities too.")] = True,
    quick: Annotated[
        bool, _traffic("Send each kind of traffic once, and less of it.", "--quick")
    ] = False,
    only: Annotated[
        list[str] | None, _traffic("Send only the conditions of this name, in which * is anything.")
    ] = None,
    skip: Annotated[list[str] | None, _traffic("Leave out the conditions of this name.")] = None,
    replay: Annotated[Path | None, _input("Send only the condition in this file.")] = None,
    prompts: Annotated[
        Path | None, _input("Send your own prompts, given one to a line or as JSON Lines.")
    ] = None,
    requests: Annotated[
        int, _size("The number of requests for each condition.", 4096)
    ] = _DEFAULTS.requests,
    max_concurrency: Annotated[
        int, _size("The most clients. The sweep tries 1 to 8, and then doubles.", MAX_CONCURRENCY)
    ] = _DEFAULTS.max_concurrency,
    max_tokens: Annotated[int, _size("The token limit of most answers.")] = _DEFAULTS.max_tokens,
    long_output_tokens: Annotated[
        int, _size("The length of the long answers.")
    ] = _DEFAULTS.long_output_tokens,
    long_prompt_tokens: Annotated[
        int, _size("The length of the long prompt, if the server's limit allows it.")
    ] = _DEFAULTS.long_prompt_tokens,
    temperature: Annotated[
        float | None, _traffic("One for every request. By default only two conditions sample.")
    ] = None,
    top_k: Annotated[
        int, _traffic("The top-k of every request, in place of the conditions' own.")
    ] = -1,
    top_p: Annotated[
        float, _traffic("The top-p of every request, in place of the conditions' own.")
    ] = 1,
) -> None:
    """Send a server varied traffic, and name the simplest traffic under which it fails."""
    # These import httpx and pydantic, which the list of commands must not need.
    from mtp_jax.oracle.sweep.analysis import analyse
    from mtp_jax.oracle.sweep.conditions import conditions
    from mtp_jax.oracle.sweep.files import Replay, read_replay, read_trials, to_line
    from mtp_jax.oracle.sweep.plan import NEUTRAL, chosen, with_sampling
    from mtp_jax.oracle.sweep.prompts import read_prompts
    from mtp_jax.utils.endpoint import connect

    saved_file = None if "://" in target else Path(target)
    if saved_file and not saved_file.is_file():
        raise InputError(f"{target} is not a URL such as http://localhost:8000, nor a file")
    if saved_file and (save or replay or not score):
        raise InputError("--save, --replay and --no-score need a server's URL")
    if not score and (not save or json_file or html_file):
        raise InputError("--no-score needs --save, and leaves nothing for --json or --html")
    written = [json_file, html_file, save, None if replay else replay_out]
    refuse_overwrite(written, [baseline, prompts, replay, saved_file])
    if (saved_file or replay) and (quick or only or skip):
        raise InputError("--quick, --only and --skip need a server's URL, and no --replay")
    sampling = _given(context, temperature=temperature, top_k=top_k or -1, top_p=top_p)
    oracle = Oracle(engine, engine_dtype, NEUTRAL | sampling, engine=engine_name)
    baseline_outputs = read_baseline(oracle, baseline)

    if saved_file:
        url = None
        trials = read_trials(saved_file)
        judgement, report = analyse(oracle, trials, baseline_outputs)
    else:
        # The user's files are checked before the server is contacted.
        plan = [read_replay(replay)] if replay else []
        prompt_ids = [] if replay else read_prompts(prompts, oracle.reader)
        seconds = require_real("--timeout", timeout, 0, above=True)
        endpoint = connect(target, api_key, served_model_name, seconds)
        url = endpoint.shown_url
        if not replay:
            given = _given(
                context,
                requests=requests,
                max_concurrency=max_concurrency,
                max_tokens=max_tokens,
                long_output_tokens=long_output_tokens,
                long_prompt_tokens=long_prompt_tokens,
            )
            sizes = replace(QUICK if quick else _DEFAULTS, **given)
            limit = min(oracle.reader.limit, endpoint.max_model_len or oracle.reader.limit)
            plan = with_sampling(conditions(prompt_ids, sizes, limit), sampling)
            plan = chosen(plan, only or (), skip or ())
        with _file_for_replies(save) as file:
            trials = _collect(endpoint, plan, file, logprobs=logprobs)
            if score:
                judgement, report = analyse(oracle, trials, baseline_outputs)
        if not score:
            _finish_without_scoring(trials, file)

    _show_conditions(report["conditions"])
    show_sequences(report, judgement, most=5, only_failed=True)
    failing = [trial for trial in trials if trial.condition.name == report["smallest_failing"]]
    if failing and not replay:
        replay_out.write_text(to_line(Replay(failing[0].condition, failing[0].sampling)))
        command = f"mtp-jax sweep URL --replay {replay_out}"
        say("sweep", f"To send the smallest failing condition again, run `{command}`.")
    conclude(context, report | {"url": url}, judgement, oracle, json_file, html_file)


def _given(context: typer.Context, **flags: Any) -> dict[str, Any]:
    """Those of the flags that the user typed."""
    sources = {name: context.get_parameter_source(name) for name in flags}
    return {name: flags[name] for name, x in sources.items() if x and x.name != "DEFAULT"}


@contextmanager
def _file_for_replies(save: Path | None) -> Iterator[Path]:
    """Without --save the replies go to a temporary file, which is kept if the sweep breaks off."""
    file = save or Path(tempfile.mkdtemp(prefix="mtp-jax-"), "sweep.jsonl")
    try:
        yield file
    except BaseException:
        say("sweep", f"The replies so far are kept. Score them with `mtp-jax sweep {file}`.")
        raise
    if not save:
        shutil.rmtree(file.parent)


def _collect(
    endpoint: "Endpoint", plan: "Sequence[Replay]", file: Path, *, logprobs: bool
) -> "list[Trial]":
    """Send each condition and write its trial to `file`, until the server stops answering."""
    from mtp_jax.oracle.sweep.client import run_trial
    from mtp_jax.oracle.sweep.files import to_line

    total = sum(one.condition.turns * len(one.condition.probes) + 1 for one in plan)
    say("sweep", f"Sending at most {total} requests to {endpoint.shown_url} for {endpoint.model}.")
    trials = []
    with file.open("w") as stream:
        for number, one in enumerate(plan, 1):
            say("sweep", f"Condition {number} of {len(plan)}: {one.condition.name}")
            trial = run_trial(endpoint, one.condition, one.sampling, logprobs=logprobs)
            trials.append(trial)
            stream.write(to_line(trial))
            stream.flush()
            if trial.recheck.get("unanswered"):
                break
    return trials


def _finish_without_scoring(trials: "Sequence[Trial]", file: Path) -> NoReturn:
    rows = [row for trial in trials for row in (*trial.rows, trial.recheck)]
    num_failed = sum("error" in row for row in rows)
    outcome = f"{num_failed} of {len(rows)} requests failed."
    say("sweep", f"{outcome} Score the replies with `mtp-jax sweep {file}`.")
    raise typer.Exit(1 if num_failed else 0)


def _show_conditions(rows: Sequence[Report]) -> None:
    headings = "condition", "n", "mean", "median", "P95", "max", "at limit", "corrupted", "errors"
    show_table(headings, map(_condition_cells, rows))
    compared = [
        [row["name"], _rates(row["acceptance"]), _rates(row["our_acceptance"])]
        for row in rows
        if row["acceptance"]
    ]
    if compared:
        show_table(["acceptance by draft position", "the server", "our drafter"], compared)


def _condition_cells(row: Report) -> list[object]:
    lengths = [round(row[key]) for key in ("mean", "median", "p95", "max")]
    shares = [f"{row[key]:.0%}" for key in ("at_limit", "corrupted")]
    return [row["name"], row["requests"], *lengths, *shares, row["errors"]]


def _rates(acceptance: Report | None) -> str:
    if acceptance is None:
        return ""
    rates = acceptance["by_position"] or [acceptance["per_step"]]
    return " ".join(f"{rate:.2f}" for rate in rates)
