"""`mtp-jax acceptance`: measure a drafter on a file of prompts."""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from mtp_jax.batch.results import json_lines
from mtp_jax.checkpoint.folder import read_config
from mtp_jax.cli import data_flags, flags
from mtp_jax.cli.acceptance_tables import show_comparison, show_results
from mtp_jax.cli.sampling_flags import with_sampling_flags
from mtp_jax.drafters.auto import AUTO
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, missing_extra, require_choice, require_real
from mtp_jax.limits import MAX_BLOCK_DRAFTS, MAX_DRAFTS
from mtp_jax.llm import LLM, engine_of
from mtp_jax.records.rows import RowOptions, survey
from mtp_jax.tools.acceptance.measure import Trial, measure
from mtp_jax.tools.acceptance.prompts import read_examples
from mtp_jax.tools.acceptance.summary import differences, rows_by_prompt, summarise

_DEFAULT_MAX_TOKENS = 256


class _Entrant(NamedTuple):
    name: str | None  # As --compare gave it.
    options: dict[str, Any]
    ks: list[int]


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
    compare: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DRAFTER",
            help="Also measure this drafter: mtp, ngram, a DFlash folder or hub id, MODULE:NAME, "
            "or a speculative config as JSON; repeatable.",
        ),
    ] = None,
    rows_file: Annotated[
        Path | None, flags.output_file("--rows", "Write each prompt's counts as JSON Lines.")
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
    ks = flags.number_list("--drafts", drafts or default_ks, 1, MAX_BLOCK_DRAFTS)
    chosen_temperatures = _parse_temperatures(temperatures, sampling.get("temperature"))
    flags.refuse_overwrite([json_file, plot_file, rows_file], [file])
    plot = _import_plot(plot_file) if plot_file else None
    # A bad option or drafter is refused before the file is read.
    entrants = [_entrant(None, engine, ks)]
    entrants += [_entrant(name, _with_drafter(engine, name), ks) for name in compare or ()]
    if too_many := set(ks).difference(*(entrant.ks for entrant in entrants)):
        raise InputError(f"--drafts has {min(too_many)}, which is more than any drafter makes")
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
        llm = LLM(**entrants[0].options)
        examples = read_examples(llm, layout, row_options, total_rows, max_prompts)
    if not chosen_temperatures:
        chosen_temperatures = sorted({0.0, llm.get_default_sampling_params().temperature})
    setup = engine_of(llm).setup
    about = {
        "model": engine.get("model", "demo"),
        "weights": "random" if engine.get("load_format") == "dummy" else "loaded",
        "drafter": type(setup.drafting.drafter).__name__,
        "dtype": setup.dtype,
        "batch": entrants[0].options["max_num_seqs"],
        "prompts": len(examples),
    }
    each: list[list[Trial]] = []
    for entrant in entrants:  # One engine at a time, since a GPU may have no room for two.
        with closing(LLM(**entrant.options) if each else llm) as llm:
            each.append(
                measure(llm, examples, entrant.ks, chosen_temperatures, other_rules=other_rules)
            )
    drafters: list[dict[str, Any]] = [
        {
            "drafter": entrant.name or about["drafter"],
            "results": summarise(trials),
            "differences": differences(trials, each[0]) if entrant.name else [],
        }
        for entrant, trials in zip(entrants, each, strict=True)
    ]

    results = drafters[0]["results"]
    title = ", ".join(f"{name}: {value}" for name, value in about.items())
    flags.write_json(json_file, about | {"results": results, "compared": drafters[1:]})
    if rows_file:
        rows = (
            {"drafter": drafter["drafter"], **row}
            for drafter, trials in zip(drafters, each, strict=True)
            for row in rows_by_prompt(trials)
        )
        rows_file.write_bytes(json_lines(rows))
    show_results(title, results)
    if compare:
        show_comparison(drafters)
    if plot:
        plot(results, title, plot_file)


def _with_drafter(engine: dict[str, Any], name: str) -> dict[str, Any]:
    """The same engine with a drafter of --compare in place of its own."""
    others = {key: x for key, x in engine.items() if key not in ("drafter", "speculative_config")}
    if name.lstrip().startswith("{"):
        return others | {"speculative_config": flags.json_object("compare", name)}
    if name in ("mtp", "ngram", "dflash"):
        return others | {"speculative_config": {"method": name}}
    if ":" in name and not os.path.exists(name):
        return others | {"drafter": flags.imported("compare", name)}
    return others | {"speculative_config": {"method": "dflash", "model": name}}


def _entrant(name: str | None, engine: dict[str, Any], ks: list[int]) -> _Entrant:
    """A drafter is measured at those of the `ks` that it can make."""
    options = Options(**_engine_options(engine, 1))
    most = MAX_DRAFTS
    if options.drafts_blocks:
        config = read_config(options.folder(weights=False), options.hf_overrides)
        most = max(options.drafting(config).choices(AUTO))
    own = [k for k in ks if k <= most]
    if not own:
        raise InputError(
            f"--drafts must have a number up to {most}, the most that {name or 'the drafter'} makes"
        )
    return _Entrant(name, _engine_options(engine, max(own)), own)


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
