"""`mtp-jax plan`: whether a model fits given GPUs, what it holds there, and its ceiling."""

from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

from mtp_jax.cli.flags import JsonFile, with_engine_flags, write_json
from mtp_jax.cli.terminal import console, inert, show_table
from mtp_jax.engine.memory.capacity import Capacity, DoesNotFit
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, require_choice, require_real
from mtp_jax.limits import BLOCK, MAX_DRAFTS, pages_for
from mtp_jax.tools.plan.cards import CARDS, Card
from mtp_jax.tools.plan.compiled import Program
from mtp_jax.tools.plan.plan import capacity_on, ceilings, compile_on, kernels_on
from mtp_jax.utils.progress import progress_bar

_PROGRAMS = "prefill", "decode", "score"


@with_engine_flags
def plan(
    engine: dict[str, Any],
    gpu: Annotated[str | None, typer.Option(help="h100 or h200.")] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GB", help="Of each card, in place of --gpu's.")
    ] = None,
    context: Annotated[
        int, typer.Option(min=1, help="Tokens a request holds, for the ceiling.")
    ] = 1024,
    acceptance: Annotated[float, typer.Option(help="Of each draft, for the ceiling.")] = 0.75,
    compile_: Annotated[
        bool, typer.Option("--compile", help="Compile the programs too, which takes minutes.")
    ] = False,
    json_file: JsonFile = None,
) -> None:
    """Say whether a model fits, from its config alone. The exit code is 1 if it does not."""
    options = Options(**engine)
    card = _card(gpu, gpu_memory)
    require_real("--acceptance", acceptance, 0, 1)
    cards = f"{options.tensor_parallel_size} x {card.name}"
    try:
        capacity = capacity_on(card, options)
    except DoesNotFit as error:
        console().print(inert(f"It does not fit {cards}: {error}."))
        write_json(json_file, {"gpus": cards, "fits": False, "reason": str(error)})
        raise typer.Exit(1) from None

    kernels = kernels_on(card, options, capacity)
    context = min(context, capacity.max_model_len)
    speeds = ceilings(capacity, options.drafts, context, acceptance, card.bandwidth or 1e12)
    holds = _holds(capacity)
    console().print(
        f"It fits {cards}: {capacity.slots} requests at once and {holds['pool_tokens']:,} tokens "
        f"of context, so {holds['requests_at_max_model_len']} of the longest, at "
        f"{capacity.max_model_len:,} tokens. Prefix cache: {capacity.snapshots} snapshots. "
        f"Kernels: {kernels}."
    )
    parts = capacity.parts | {"available": capacity.available_bytes}
    show_table(["on each GPU", "GB"], [(name, f"{size / 1e9:.2f}") for name, size in parts.items()])
    show_table(
        ["batch", "k", "GB per step", "tokens per step", "ceiling, tokens/s"],
        [
            (
                x.batch,
                x.k,
                f"{x.step_bytes / 1e9:.2f}",
                f"{x.tokens_per_step:.2f}",
                f"{x.tokens_per_second:,.0f}",
            )
            for x in speeds
        ],
    )
    speed = (
        f"at {card.bandwidth / 1e12:g} TB/s" if card.bandwidth else "for each TB/s of the card's"
    )
    console().print(
        f"The ceiling is computed, not measured: memory traffic alone {speed}, with {context:,} "
        f"tokens of context and an acceptance of {acceptance:g}."
    )
    compiled = _compiled(card, options, capacity) if compile_ else []
    fits = all(program.total_bytes <= capacity.available_bytes for program in compiled)
    report = {"gpus": cards, "fits": fits, "kernels": str(kernels), **holds, "bytes": parts}
    details = {"ceilings": list(map(asdict, speeds)), "programs": list(map(asdict, compiled))}
    write_json(json_file, report | {"bandwidth": card.bandwidth} | details)
    if not fits:
        console().print(
            "Compiled, it does not fit; lower --max-num-batched-tokens or --max-num-seqs."
        )
        raise typer.Exit(1)


def _card(gpu: str | None, memory: float | None) -> Card:
    if gpu is None and memory is None:
        raise InputError("name the card with --gpu, or give its size with --gpu-memory")
    known = CARDS[require_choice("--gpu", gpu.lower(), CARDS)] if gpu is not None else None
    if known and memory is None:
        return known
    size = require_real("--gpu-memory", memory, 0, 10_000, above=True)
    card = known or Card("GPU", 0, None, hopper=False)
    return replace(card, name=f"{size:g} GB {card.name}", memory=int(size * 1e9))


def _holds(capacity: Capacity) -> dict[str, int]:
    longest = capacity.pages // pages_for(capacity.max_model_len + MAX_DRAFTS)
    return {
        "max_num_seqs": capacity.slots,
        "max_model_len": capacity.max_model_len,
        "pool_tokens": capacity.pages * BLOCK,
        "snapshots": capacity.snapshots,
        "requests_at_max_model_len": min(longest, capacity.slots),
    }


def _compiled(card: Card, options: Options, capacity: Capacity) -> list[Program]:
    programs = []
    with progress_bar("Compiling", len(_PROGRAMS)) as advance:
        for name in _PROGRAMS:
            programs.append(compile_on(card, options, capacity, name))
            advance(1)
    figures = [_figures(program) for program in programs]
    show_table(
        ["compiled for sm_90a", *(program.name for program in programs)],
        [(name, *(column[name] for column in figures)) for name in figures[0]],
    )
    uses = [use for program in programs for use in program.kernels]
    by_name = {use.name: [one for one in uses if one.name == use.name] for use in uses}
    if by_name:
        show_table(
            ["kernel", "shapes", "most registers", "spilled bytes"],
            [
                (
                    name,
                    len(same),
                    max(x.registers for x in same),
                    sum(x.spilled_bytes for x in same),
                )
                for name, same in sorted(by_name.items())
            ],
        )
    return programs


def _figures(program: Program) -> dict[str, object]:
    return {
        "GB": f"{program.total_bytes / 1e9:.2f}",
        "temporary GB": f"{program.temporary_bytes / 1e9:.2f}",
        "state updated in place": "yes" if program.state_in_place else "no",
        "buffers passed": program.buffers,
        "launches in the program": program.launches,
        "collectives in the program": program.collectives,
        "branches in the program": program.branches,
        "launches in a greedy step": program.launches_per_step,
        "CUDA graphs in a greedy step": program.graphs,
        "host syncs in a greedy step": program.host_syncs,
    }
