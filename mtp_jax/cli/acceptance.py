"""`mtp-jax acceptance`: measure a drafter on a file of prompts."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from mtp_jax import LLM
from mtp_jax.batch.job import Job, survey
from mtp_jax.cli import data_flags, flags
from mtp_jax.cli.sampling_flags import with_sampling_flags
from mtp_jax.cli.terminal import console, show_table
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, missing_extra, require_choice, require_real
from mtp_jax.limits import MAX_DRAFTS
from mtp_jax.text.inert import inert
from mtp_jax.tools.acceptance.measure import measure, read_questions
from mtp_jax.tools.acceptance.summary import Figure, summarise

_OTHERS = {"rejection": "rejection sampling", "greedy_drafts": "greedy drafts"}


@flags.with_engine_flags
@with_sampling_flags()
def acceptance(
    engine: dict[str, Any],
    sampling: dict[str, Any],
    file: data_flags.DataFile,
    drafts: Annotated[
        str | None, typer.Option("--drafts", "-k", help="Values of k. Default: 1,2,3.")
    ] = None,
    temperatures: Annotated[
        str | None, typer.Option(help="As in 0,0.6. Default: 0 and the generation config's.")
    ] = None,
    max_prompts: Annotated[
        int, typer.Option(min=1, max=10_000, help="Taken evenly from the file.")
    ] = 80,
    other_rules: Annotated[
        bool, typer.Option(help="Find what rejection sampling would have accepted.")
    ] = True,
    json_file: flags.JsonFile = None,
    plot_file: Annotated[
        Path | None, flags.output_file("--plot", "A PNG, SVG or PDF file.")
    ] = None,
    seed: data_flags.Seed = 0,
    form: data_flags.Format = None,
    prompt_column: data_flags.PromptColumn = None,
    chat: data_flags.Chat = False,
    system: data_flags.System = None,
    chat_template_kwargs: data_flags.TemplateKwargs = "{}",
) -> None:
    """Measure acceptance, tokens per step and speed-up, by k, temperature and category."""
    given = Options(**engine).fixed_drafts
    ks = flags.number_list("--drafts", drafts or str(given or "1,2,3"), 1, MAX_DRAFTS)
    heats = _temperatures(temperatures, sampling.get("temperature"))
    flags.refuse_overwrite([json_file, plot_file], [file])
    draw = _plotter(plot_file) if plot_file else None
    engine = {"max_num_seqs": 1, "enable_prefix_caching": False} | _with_drafts(engine, max(ks))
    engine["logprobs_mode"] = "processed_logprobs"
    variables = flags.json_object("chat_template_kwargs", chat_template_kwargs) or {}
    job = Job(engine, {"max_tokens": 256} | sampling, seed, prompt_column, chat, system, variables)
    with data_flags.data_file(file, form, prompt_column) as layout:
        total = survey(layout, prompt_column).rows
        llm = LLM(**engine)
        questions = read_questions(llm, layout, job, total, max_prompts)
    heats = heats or sorted({0.0, llm.get_default_sampling_params().temperature})
    results = summarise(measure(llm, questions, ks, heats, other_rules=other_rules))

    setup = llm._engine.runner.setup
    about = {
        "model": engine.get("model", "demo"),
        "weights": "random" if engine.get("load_format") == "dummy" else "trained",
        "drafter": type(setup.drafting.drafter).__name__,
        "dtype": setup.dtype,
        "batch": engine["max_num_seqs"],
        "prompts": len(questions),
    }
    title = ", ".join(f"{name}: {value}" for name, value in about.items())
    flags.write_json(json_file, about | {"results": results})
    _show(title, results)
    if draw:
        draw(results, title, plot_file)


def _with_drafts(engine: dict[str, Any], k: int) -> dict[str, Any]:
    config = engine.get("speculative_config") or {}
    return engine | {
        "num_speculative_tokens": k,
        "speculative_config": config | {"num_speculative_tokens": k},
    }


def _temperatures(text: str | None, one: float | None) -> list[float]:
    if text is None:
        return [] if one is None else [one]
    if one is not None:
        raise InputError("give either --temperature or --temperatures")
    try:
        values = [float(part) for part in text.replace(",", " ").split() or [""]]
    except ValueError:
        raise InputError(f"--temperatures must be numbers, as in 0,0.6; not {text!r:.60}") from None
    return sorted({require_real("each of --temperatures", value, 0) for value in values})


def _plotter(file: Path) -> Callable[..., None]:
    require_choice("--plot's suffix", file.suffix.lower(), (".png", ".svg", ".pdf"))
    try:
        from mtp_jax.tools.acceptance.plot import plot
    except ImportError as error:
        raise missing_extra("--plot", "plot", error) from None
    return plot


def _show(title: str, results: list[dict[str, Any]]) -> None:
    overall = [x for x in results if x["category"] is None]
    others = {rule: name for rule, name in _OTHERS.items() if rule in results[0]}
    deepest = [x for x in overall if x["k"] == overall[-1]["k"]]
    console().print(inert(title))
    show_table(
        ["category", "temp.", "k", "tokens per step", "speed-up", *others.values()],
        [
            (
                *(x["category"] or "all", f"{x['temperature']:g}", x["k"]),
                *(_cell(x["coupled"]["tokens_per_step"]), _cell(x["speed_up"])),
                *(_cell(x[rule]["tokens_per_step"], interval=False) for rule in others),
            )
            for x in results
        ],
    )
    show_table(
        ["temp.", "position", "conditional", "cumulative", *others.values()],
        [
            (
                *(f"{x['temperature']:g}", at + 1),
                *(_cell(x["coupled"][kind][at]) for kind in ("conditional", "cumulative")),
                *(_cell(x[rule]["conditional"][at], interval=False) for rule in others),
            )
            for x in deepest
            for at in range(x["k"])
        ],
    )
    console().print(
        "Conditional: accepted, given that all drafts before were. Cumulative: accepted with all "
        "before. In brackets, 95% intervals. Speed-up is of decoding, against no drafts."
        + " The last two columns are what those rules would give on the same text: tokens per "
        "step, and conditional acceptance." * bool(others)
    )


def _cell(figure: Figure, *, interval: bool = True) -> str:
    value, low, high = (figure[key] for key in ("value", "low", "high"))
    spread = f" ({low:.2f}-{high:.2f})" if interval and low is not None else ""
    return "-" if value is None else f"{value:.2f}{spread}"
