"""`mtp-jax sweep`: find the traffic under which a server corrupts its output."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mtp_jax.cli.flags import JsonFile, output_file, refuse_overwrite, with_engine_flags
from mtp_jax.cli.terminal import say, show_table
from mtp_jax.cli.verdicts import Baseline, EngineDtype, HtmlFile, conclude, show_sequences
from mtp_jax.errors import InputError, require_real
from mtp_jax.oracle.oracle import Oracle
from mtp_jax.oracle.report import Report
from mtp_jax.oracle.sweep.sizes import MAX_CONCURRENCY, MAX_TOKENS, Sizes
from mtp_jax.oracle.verification import read_baseline

if TYPE_CHECKING:
    from mtp_jax.oracle.sweep.client import Server
    from mtp_jax.oracle.sweep.files import Replay, Trial

_TRAFFIC = "Traffic"
_USUAL = Sizes()


def _size(purpose: str, most: int = MAX_TOKENS) -> Any:
    return typer.Option(min=1, max=most, help=purpose, rich_help_panel=_TRAFFIC)


def _input(purpose: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, help=purpose, rich_help_panel=_TRAFFIC)


@with_engine_flags
def sweep(
    engine: dict[str, Any],
    target: Annotated[
        str, typer.Argument(metavar="URL", help="Your server; or a file from --save, to score it.")
    ],
    engine_dtype: EngineDtype = "bfloat16",
    baseline: Baseline = None,
    json_file: JsonFile = None,
    html_file: HtmlFile = None,
    save: Annotated[Path | None, output_file("--save", "Keep the replies in this file.")] = None,
    score: Annotated[bool, typer.Option(help="--no-score only collects, with no weights.")] = True,
    replay_out: Annotated[
        Path, output_file("--replay-out", "Where the smallest failing condition goes.")
    ] = Path("mtp-jax-replay.json"),
    api_key: Annotated[str | None, typer.Option(envvar="VLLM_API_KEY")] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="Default: the first that it lists.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds for each request.")] = 600,
    logprobs: Annotated[bool, typer.Option(help="Check log-probabilities too.")] = True,
    replay: Annotated[Path | None, _input("Send only this file's condition.")] = None,
    prompts: Annotated[Path | None, _input("Your own: one to a line, or JSON Lines.")] = None,
    requests: Annotated[int, _size("For each condition.", 4096)] = _USUAL.requests,
    max_concurrency: Annotated[
        int, _size("1 to 8, then doubling.", MAX_CONCURRENCY)
    ] = _USUAL.max_concurrency,
    max_tokens: Annotated[int, _size("Of most answers.")] = _USUAL.max_tokens,
    long_output_tokens: Annotated[int, _size("Of the long answers.")] = _USUAL.long_output_tokens,
    long_prompt_tokens: Annotated[int, _size("Or the server's limit.")] = _USUAL.long_prompt_tokens,
    temperature: Annotated[float, typer.Option(rich_help_panel=_TRAFFIC)] = 0,
    top_k: Annotated[int, typer.Option(rich_help_panel=_TRAFFIC)] = -1,
    top_p: Annotated[float, typer.Option(rich_help_panel=_TRAFFIC)] = 1,
) -> None:
    """Drive a server through varied traffic, and name the smallest under which it fails."""
    # These need httpx and pydantic, which the list of commands does without.
    from mtp_jax.oracle.sweep import analysis, client, files
    from mtp_jax.oracle.sweep.conditions import conditions, read_prompts

    live = "://" in target
    if not live and not Path(target).is_file():
        raise InputError(f"{target} is not a URL such as http://localhost:8000, nor a file")
    if not live and (save or replay or not score):
        raise InputError("--save, --replay and --no-score need a server's URL")
    if not score and (not save or json_file or html_file):
        raise InputError("--no-score needs --save, and leaves nothing for --json or --html")
    written = [json_file, html_file, save, None if replay else replay_out]
    refuse_overwrite(written, [baseline, prompts, replay, None if live else Path(target)])
    sampling = client.NEUTRAL | {"temperature": temperature, "top_k": top_k or -1, "top_p": top_p}
    oracle = Oracle(engine, engine_dtype, sampling)
    url = None
    calibration = read_baseline(oracle, baseline)

    if live:
        sizes = Sizes(requests, max_concurrency, max_tokens, long_output_tokens, long_prompt_tokens)
        plan = [files.read_replay(replay)] if replay else []
        questions = [] if replay else read_prompts(prompts, oracle.reader)
        seconds = require_real("--timeout", timeout, 0, above=True)
        server = client.Server(target, api_key, seconds, logprobs, served_model_name)
        limit = min(oracle.reader.limit, server.limit or oracle.reader.limit)
        url = server.shown_url
        plan = plan or [files.Replay(x, sampling) for x in conditions(questions, sizes, limit)]
    with _kept(save) if live else nullcontext(Path(target)) as file:
        trials = _collect(server, plan, file) if live else files.read_trials(file)
        if score:
            judgement, report = analysis.analyse(oracle, trials, calibration)
    if not score:
        failed = sum("error" in row for x in trials for row in (*x.rows, x.recheck))
        say("sweep", f"{failed} requests failed; score the replies with `mtp-jax sweep {save}`")
        raise typer.Exit(min(failed, 1))

    _show_conditions(report["conditions"])
    show_sequences(report, most=5, only_failed=True)
    failing = next((x for x in trials if x.condition.name == report["smallest_failing"]), None)
    if failing and not replay:
        replay_out.write_text(files.stored(files.Replay(failing.condition, failing.sampling)))
        say("sweep", f"`mtp-jax sweep URL --replay {replay_out}` sends that condition again")
    conclude(report | {"url": url}, judgement, oracle, json_file, html_file)


@contextmanager
def _kept(save: Path | None) -> Iterator[Path]:
    """Without --save the replies go to a temporary file, which stays if scoring breaks off."""
    file = save or Path(tempfile.mkdtemp(prefix="mtp-jax-"), "sweep.jsonl")
    try:
        yield file
    except BaseException:
        say("sweep", f"the replies so far are kept; score them with `mtp-jax sweep {file}`")
        raise
    if not save:
        shutil.rmtree(file.parent)


def _collect(server: "Server", plan: "Sequence[Replay]", file: Path) -> "list[Trial]":
    from mtp_jax.oracle.sweep import files

    total = sum(x.condition.turns * len(x.condition.probes) + 1 for x in plan)
    say("sweep", f"at most {total} requests to {server.shown_url}, for {server.name}")
    trials = []
    with file.open("w") as stream:
        for step, one in enumerate(plan, 1):
            say("sweep", f"{step}/{len(plan)} {one.condition.name}")
            trials.append(server.run(one.condition, one.sampling))
            print(files.stored(trials[-1]), end="", file=stream, flush=True)
            if trials[-1].recheck.get("unanswered"):
                break
    return trials


def _show_conditions(rows: Sequence[Report]) -> None:
    def rates(acceptance: Report | None) -> str:
        shares = (acceptance["by_position"] or [acceptance["per_step"]]) if acceptance else []
        return " ".join(f"{share:.2f}" for share in shares)

    def cells(x: Report) -> list[object]:
        lengths = [round(x[key]) for key in ("mean", "median", "p95", "max")]
        shares = f"{x['at_limit']:.0%}", f"{x['corrupted']:.0%}"
        return [x["name"], x["requests"], *lengths, *shares, x["errors"]]

    headings = "condition", "n", "mean", "median", "P95", "max", "at limit", "corrupted", "errors"
    show_table(headings, map(cells, rows))
    if compared := [x for x in rows if x["acceptance"]]:
        both = ([x["name"], rates(x["acceptance"]), rates(x["our_acceptance"])] for x in compared)
        show_table(["acceptance by position", "the server", "our head"], both)
