"""`mtp-jax acceptance`: measure a drafter on a file of prompts."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from mtp_jax.cli import data_flags, flags
from mtp_jax.cli.sampling_flags import with_sampling_flags
from mtp_jax.cli.terminal import console, show_table
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, missing_extra, require_choice, require_real
from mtp_jax.limits import MAX_DRAFTS
from mtp_jax.llm import LLM, engine_of
from mtp_jax.records.rows import RowOptions, survey
from mtp_jax.text.inert import inert
from mtp_jax.tools.acceptance.measure import measure
from mtp_jax.tools.acceptance.prompts import read_examples
from mtp_jax.tools.acceptance.summary import Estimate, summarise

_OTHER_RULES = {"rejection": "rejection sampling", "greedy_drafts": "greedy drafts"}
_DEFAULT_MAX_TOKENS = 256


@flags.with_engine_flags
@with_sampling_flags()
def acceptance(
    engine: dict[str, Any],
    sampling: dict[str, Any],
    file: data_flags.DataFile,
    drafts: Annotated[
        str | None,
        typer.Option("--drafts", "-k", help="The numbers of drafts to try. Default: 1,2,3."),
    ] = None,
    temperatures: Annotated[
        str | None,
        typer.Option(help="A list such as 0,0.6. Default: 0 and the generation config's value."),
    ] = None,
    max_prompts: Annotated[
        int,
        typer.Option(
            min=1, max=10_000, help="The most prompts to use, taken evenly from the file."
        ),
    ] = 80,
    other_rules: Annotated[
        bool, typer.Option(help="Also report what rejection sampling would have accepted.")
    ] = True,
    json_file: flags.JsonFile = None,
    plot_file: Annotated[
        Path | None, flags.output_file("--plot", "Draw the results in this PNG, SVG or PDF file.")
    ] = None,
    seed: data_flags.Seed = 0,
    file_format: data_flags.Format = None,
    prompt_column: data_flags.PromptColumn = None,
    chat: data_flags.Chat = False,
    system: data_flags.System = None,
    chat_template_kwargs: data_flags.TemplateKwargs = "{}",
) -> None:
    """Measure acceptance, tokens per step and speed-up, by k, temperature and category."""
    default_ks = str(Options(**engine).fixed_drafts or "1,2,3")
    ks = flags.number_list("--drafts", drafts or default_ks, 1, MAX_DRAFTS)
    chosen_temperatures = _parse_temperatures(temperatures, sampling.get("temperature"))
    flags.refuse_overwrite([json_file, plot_file], [file])
    plot = _import_plot(plot_file) if plot_file else None
    engine = _engine_options(engine, max(ks))
    Options(**engine)  # This refuses a bad option before the file is read.
    row_options = RowOptions(
        sampling={"max_tokens": _DEFAULT_MAX_TOKENS} | sampling,
        seed=seed,
        prompt_column=prompt_column,
        chat=chat,
        system=system,
        chat_template_kwargs=flags.json_object("chat_template_kwargs", chat_template_kwargs) or {},
    )
    with data_flags.data_file(file, file_format, prompt_column) as layout:
        total_rows = survey(layout, prompt_column).rows
        llm = LLM(**engine)
        examples = read_examples(llm, layout, row_options, total_rows, max_prompts)
    if not chosen_temperatures:
        chosen_temperatures = sorted({0.0, llm.get_default_sampling_params().temperature})
    trials = measure(llm, examples, ks, chosen_temperatures, other_rules=other_rules)
    results = summarise(trials)

    setup = engine_of(llm).setup
    about = {
        "model": engine.get("model", "demo"),
        "weights": "random" if engine.get("load_format") == "dummy" else "trained",
        "drafter": type(setup.drafting.drafter).__name__,
        "dtype": setup.dtype,
        "batch": engine["max_num_seqs"],
        "prompts": len(examples),
    }
    title = ", ".join(f"{name}: {value}" for name, value in about.items())
    flags.write_json(json_file, about | {"results": results})
    _show(title, results)
    if plot:
        plot(results, title, plot_file)


def _engine_options(given: dict[str, Any], k: int) -> dict[str, Any]:
    """Add this command's defaults to the user's options, and override those that it depends on."""
    defaults = {"max_num_seqs": 1, "enable_prefix_caching": False}
    speculative_config = given.get("speculative_config") or {}
    required = {
        "num_speculative_tokens": k,
        "speculative_config": speculative_config | {"num_speculative_tokens": k},
        "logprobs_mode": "processed_logprobs",  # Rejection sampling compares these.
    }
    return defaults | given | required


def _parse_temperatures(text: str | None, single: float | None) -> list[float]:
    """Return the values of --temperatures or of --temperature, or none if neither was given."""
    if text is None:
        return [] if single is None else [single]
    if single is not None:
        raise InputError("give either --temperature or --temperatures")
    parts = text.replace(",", " ").split() or [""]
    try:
        values = [float(part) for part in parts]
    except ValueError:
        raise InputError(f"--temperatures must be numbers, as in 0,0.6; not {text!r:.60}") from None
    return sorted({require_real("each of --temperatures", value, 0) for value in values})


def _import_plot(file: Path) -> Callable[..., None]:
    """Import the plotting code now, so that a missing extra is reported before the long run."""
    require_choice("--plot's suffix", file.suffix.lower(), (".png", ".svg", ".pdf"))
    try:
        from mtp_jax.tools.acceptance.plot import plot
    except ImportError as error:
        raise missing_extra("--plot", "plot", error) from None
    return plot


def _show(title: str, results: list[dict[str, Any]]) -> None:
    other_rules = {rule: name for rule, name in _OTHER_RULES.items() if rule in results[0]}
    console().print(inert(title))
    _show_tokens_per_step(results, other_rules)
    _show_acceptance(results, other_rules)
    notes = [
        "Conditional acceptance is the rate at which a draft was accepted, given that all earlier "
        "drafts of its step were. Cumulative acceptance is the rate at which it and all earlier "
        "drafts were accepted.",
        "The speed-up compares the time of decoding with the same run without drafts. "
        "The ranges in brackets are 95% intervals.",
    ]
    if other_rules:
        notes.append(
            "The last two columns show what those rules would give on the same text: tokens per "
            "step in the first table, and conditional acceptance in the second."
        )
    console().print("\n".join(notes))


def _show_tokens_per_step(results: list[dict[str, Any]], other_rules: dict[str, str]) -> None:
    rows = []
    for result in results:
        row = [
            result["category"] or "all",
            f"{result['temperature']:g}",
            result["k"],
            _with_interval(result["coupled"]["tokens_per_step"]),
            _with_interval(result["speed_up"]),
        ]
        row += [_value(result[rule]["tokens_per_step"]) for rule in other_rules]
        rows.append(row)
    headings = ["category", "temp.", "k", "tokens per step", "speed-up", *other_rules.values()]
    show_table(headings, rows)


def _show_acceptance(results: list[dict[str, Any]], other_rules: dict[str, str]) -> None:
    """Show the acceptance at each draft position, over all prompts and for the largest k."""
    max_k = max(result["k"] for result in results)
    rows = []
    for result in results:
        if result["category"] is not None or result["k"] != max_k:
            continue
        for position in range(max_k):
            row = [
                f"{result['temperature']:g}",
                position + 1,
                _with_interval(result["coupled"]["conditional"][position]),
                _with_interval(result["coupled"]["cumulative"][position]),
            ]
            row += [_value(result[rule]["conditional"][position]) for rule in other_rules]
            rows.append(row)
    show_table(["temp.", "position", "conditional", "cumulative", *other_rules.values()], rows)


def _value(estimate: Estimate) -> str:
    return "-" if estimate["value"] is None else f"{estimate['value']:.2f}"


def _with_interval(estimate: Estimate) -> str:
    if estimate["value"] is None or estimate["low"] is None:
        return _value(estimate)
    return f"{_value(estimate)} ({estimate['low']:.2f}-{estimate['high']:.2f})"
