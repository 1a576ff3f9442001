"""`mtp-jax plan`: whether a model fits given GPUs, what it holds there, and its roofline."""

from collections import defaultdict
from dataclasses import asdict, replace
from typing import Annotated, Any

import jax
import typer

from mtp_jax.cli.flags import JsonFile, with_engine_flags, write_json
from mtp_jax.cli.terminal import console, show_table
from mtp_jax.engine.memory.capacity import Capacity, DoesNotFit
from mtp_jax.engine.options import Options
from mtp_jax.errors import InputError, require_choice, require_real
from mtp_jax.limits import BLOCK
from mtp_jax.text.inert import inert
from mtp_jax.tools.plan.cards import CARDS, Card
from mtp_jax.tools.plan.compiled import PROGRAMS, ProgramReport
from mtp_jax.tools.plan.plan import (
    Roofline,
    architecture_of,
    capacity_on,
    compile_on,
    kernels_on,
    rooflines,
)
from mtp_jax.utils.progress import progress_bar

_TERABYTE = 1e12


@with_engine_flags
def plan(
    engine: dict[str, Any],
    gpu: Annotated[
        str | None, typer.Option(help=f"The GPU to plan for: {', '.join(CARDS)}.")
    ] = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(metavar="GB", help="The memory of each GPU. It overrides that of --gpu."),
    ] = None,
    context: Annotated[
        int, typer.Option(min=1, help="The context length that the roofline assumes.")
    ] = 1024,
    acceptance: Annotated[
        float, typer.Option(help="The acceptance rate that the roofline assumes.")
    ] = 0.75,
    compile_: Annotated[
        bool, typer.Option("--compile", help="Also compile the programs, which takes minutes.")
    ] = False,
    json_file: JsonFile = None,
) -> None:
    """Say from its config alone whether a model fits a GPU. The exit code is 1 if it does not."""
    if compile_:  # Otherwise the CUDA plugin looks for a driver, and withdraws if it finds none.
        jax.config.update("jax_platforms", "cpu")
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
    bandwidth = card.bandwidth or _TERABYTE
    speeds = rooflines(capacity, options.drafts, context, acceptance, bandwidth)
    limits = _limits(capacity)
    memory = capacity.parts | {"available": capacity.available_bytes}
    console().print(
        f"It fits {cards}. Up to {capacity.slots} requests run at once. The KV cache holds "
        f"{limits['pool_tokens']:,} tokens, which is enough for "
        f"{limits['requests_at_max_model_len']} at the maximum length of "
        f"{capacity.max_model_len:,} tokens. The prefix cache holds {capacity.snapshots} "
        f"snapshots. Kernels: {kernels}."
    )
    memory_rows = [(name, _gigabytes(size)) for name, size in memory.items()]
    show_table(["on each GPU", "GB"], memory_rows)
    _show_rooflines(speeds, card, context, acceptance)

    programs = []
    if compile_:
        programs = _compile_programs(card, options, capacity)
        _show_programs(programs, card)
        _show_kernels(programs)
    fits = all(program.total_bytes <= capacity.available_bytes for program in programs)
    report = {
        "gpus": cards,
        "fits": fits,
        "kernels": str(kernels),
        **limits,
        "bytes": memory,
        "bandwidth": card.bandwidth,
        "ceilings": [asdict(roofline) for roofline in speeds],
        "programs": [asdict(program) for program in programs],
    }
    write_json(json_file, report)
    if not fits:
        console().print(
            "A compiled program needs more memory than was planned, and does not fit. "
            "Lower --max-num-batched-tokens or --max-num-seqs."
        )
        raise typer.Exit(1)


def _card(gpu: str | None, memory: float | None) -> Card:
    if gpu is None and memory is None:
        raise InputError("name the card with --gpu, or give its size with --gpu-memory")
    if gpu is None:
        card = Card("GPU", memory=0, bandwidth=None, architecture=None)
    else:
        card = CARDS[require_choice("--gpu", gpu.lower(), CARDS)]
    if memory is None:
        return card
    gigabytes = require_real("--gpu-memory", memory, 0, 10_000, above=True)
    return replace(card, name=f"{gigabytes:g} GB {card.name}", memory=int(gigabytes * 1e9))


def _limits(capacity: Capacity) -> dict[str, int]:
    longest_requests = capacity.pages // capacity.table_width
    return {
        "max_num_seqs": capacity.slots,
        "max_model_len": capacity.max_model_len,
        "pool_tokens": capacity.pages * BLOCK,
        "snapshots": capacity.snapshots,
        "requests_at_max_model_len": min(longest_requests, capacity.slots),
    }


def _compile_programs(card: Card, options: Options, capacity: Capacity) -> list[ProgramReport]:
    programs = []
    with progress_bar("Compiling", len(PROGRAMS)) as advance:
        for name in PROGRAMS:
            programs.append(compile_on(card, options, capacity, name))
            advance(1)
    return programs


def _show_rooflines(speeds: list[Roofline], card: Card, context: int, acceptance: float) -> None:
    rows = [
        (
            roofline.batch,
            roofline.k,
            _gigabytes(roofline.step_bytes),
            f"{roofline.tokens_per_step:.2f}",
            f"{roofline.tokens_per_second:,.0f}",
        )
        for roofline in speeds
    ]
    show_table(["batch", "k", "GB per step", "tokens per step", "roofline, tokens/s"], rows)
    if card.bandwidth:
        bandwidth = f"at {card.bandwidth / _TERABYTE:g} TB/s"
    else:
        bandwidth = "for each TB/s of the GPU's bandwidth"
    console().print(
        f"The roofline is computed, not measured. It is the speed {bandwidth} if a step cost "
        f"nothing but its memory traffic, with {context:,} tokens of context and an acceptance "
        f"rate of {acceptance:g}."
    )


def _show_programs(programs: list[ProgramReport], card: Card) -> None:
    columns = [_figures(program) for program in programs]
    rows = [(name, *(column[name] for column in columns)) for name in columns[0]]
    title = f"compiled for {architecture_of(card).name}"
    show_table([title, *(program.name for program in programs)], rows)


def _show_kernels(programs: list[ProgramReport]) -> None:
    """Show one row for each kernel, which sums up all the shapes that it was compiled for."""
    by_name = defaultdict(list)
    for program in programs:
        for kernel in program.kernels:
            by_name[kernel.name].append(kernel)
    rows = []
    for name, shapes in sorted(by_name.items()):
        registers = max(kernel.registers for kernel in shapes)
        spilled_bytes = sum(kernel.spilled_bytes for kernel in shapes)
        rows.append((name, len(shapes), registers, spilled_bytes))
    if rows:
        show_table(["kernel", "shapes", "most registers", "spilled bytes"], rows)


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f}"


def _figures(program: ProgramReport) -> dict[str, object]:
    return {
        "GB": _gigabytes(program.total_bytes),
        "temporary GB": _gigabytes(program.temporary_bytes),
        "state updated in place": "yes" if program.state_in_place else "no",
        "buffers passed": program.buffers,
        "launches in the program": program.launches,
        "collectives in the program": program.collectives,
        "branches in the program": program.branches,
        "launches in a greedy step": program.launches_per_step,
        "CUDA graphs in a greedy step": program.graphs,
        "host syncs in a greedy step": program.host_syncs,
    }
