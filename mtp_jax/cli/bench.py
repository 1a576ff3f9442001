"""`mtp-jax bench`: time prefill and decode, and print a table."""

import os
import platform
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from mtp_jax.cli.flags import JsonFile, number_list, with_engine_flags, write_json
from mtp_jax.cli.terminal import console, show_table
from mtp_jax.drafters.auto import AUTO, CHOICES, Drafts
from mtp_jax.engine.memory.devices import claim_gpu_memory
from mtp_jax.engine.options import MAX_SEQUENCES, Options
from mtp_jax.errors import InputError, require_int, require_real
from mtp_jax.limits import MAX_BLOCK_DRAFTS
from mtp_jax.llm import LLM, engine_of
from mtp_jax.ops.selfcheck.bandwidth import read_bandwidth
from mtp_jax.text.inert import inert
from mtp_jax.tools.bench.run import (
    Measurement,
    Profile,
    Workload,
    profile_engine,
    time_engine,
    time_server,
)
from mtp_jax.tools.bench.transformers_timer import TransformersTimer

_ENGINE_STEPS = 16
_SERVER_TOKENS = 128
_COLUMNS = (
    "work",
    "batch",
    "k",
    "tokens/s",
    "tokens/step",
    "outside shortlist",
    "roofline",
    "of roofline",
    "transformers",
    "speed-up",
)


@with_engine_flags
def bench(
    engine: dict[str, Any],
    batch_sizes: Annotated[
        str, typer.Option(help="The numbers of requests that decode together.")
    ] = "1,8",
    drafts: Annotated[
        str | None,
        typer.Option(
            "--drafts",
            "-k",
            help="The numbers of drafts to time, as in 0,2,auto. Default: 0 and the engine's own.",
        ),
    ] = None,
    prefill_tokens: Annotated[
        int, typer.Option(min=1, help="The length of the prompt whose prefill is timed.")
    ] = 512,
    context: Annotated[
        int | None,
        typer.Option(
            min=1, help="Decode after this many random tokens, instead of after short questions."
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help="Decode steps per trial. Default: 16, or 128 tokens with --url."),
    ] = None,
    repeats: Annotated[
        int, typer.Option(min=1, help="Trials for each row. The median is reported.")
    ] = 3,
    simulate_acceptance: Annotated[
        float | None,
        typer.Option(help="Run the drafter, but make each draft correct with this probability."),
    ] = None,
    random_weights: Annotated[
        bool,
        typer.Option("--random-weights", help="Use random weights, which need only config.json."),
    ] = False,
    whole_vocabulary: Annotated[
        bool,
        typer.Option(
            "--whole-vocabulary",
            help="Let random prompts and weights use every token, and not only the common ones.",
        ),
    ] = False,
    transformers: Annotated[
        bool, typer.Option("--transformers", help="Time transformers in the same run.")
    ] = False,
    profiled: Annotated[
        bool, typer.Option("--profile", help="Also show a decode step's time by kernel.")
    ] = False,
    url: Annotated[
        str | None, typer.Option(help="Time this OpenAI-compatible server instead of the engine.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="VLLM_API_KEY", help="The server's API key.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The server's model. Default: the first that it lists.")
    ] = None,
    json_file: JsonFile = None,
) -> None:
    """Time prefill and decode, and compare decode with the memory-bandwidth roofline."""
    sizes = number_list("--batch-sizes", batch_sizes, 1, engine.get("max_num_seqs", MAX_SEQUENCES))
    workload = Workload(
        prefill_tokens=prefill_tokens,
        batch_sizes=sizes,
        drafts=[],
        context=None,
        steps=steps or (_ENGINE_STEPS if url is None else _SERVER_TOKENS),
        repeats=repeats,
        acceptance=None,
    )
    if url is not None:
        local_flags = (drafts, context, random_weights, transformers, simulate_acceptance, profiled)
        if engine or whole_vocabulary or any(local_flags):
            raise InputError("--url times a server as it is, so it excludes the engine's flags")
        _bench_server(url, api_key, served_model_name, workload, json_file)
        return

    ks = [] if drafts is None else _parse_drafts(drafts)
    if simulate_acceptance is not None:
        require_real("--simulate-acceptance", simulate_acceptance, 0, 1)
    if transformers and "hf_overrides" in engine:
        raise InputError("--transformers reads config.json as it is, so it excludes --hf-overrides")
    if random_weights:
        engine["load_format"] = "dummy"
    workload = replace(workload, drafts=ks, context=context, acceptance=simulate_acceptance)
    if whole_vocabulary:
        workload = replace(workload, common_tokens=2**31)
    _bench_engine(engine, workload, json_file, transformers=transformers, profiled=profiled)


def _parse_drafts(text: str) -> list[Drafts]:
    parts = text.replace(",", " ").split()
    numbers = " ".join(part for part in parts if part != AUTO)
    ks: list[Drafts] = []
    if numbers or AUTO not in parts:
        ks += number_list("--drafts", numbers, 0, MAX_BLOCK_DRAFTS)
    if AUTO in parts:
        ks.append(AUTO)
    return ks


def _bench_engine(
    options: dict[str, Any],
    workload: Workload,
    json_file: Path | None,
    *,
    transformers: bool,
    profiled: bool,
) -> None:
    """If `workload.drafts` is empty, this times k = 0 and the engine's own k."""
    random_weights = options.get("load_format") == "dummy"
    if workload.drafts:
        fixed = max((k for k in workload.drafts if isinstance(k, int)), default=0)
        # For a block drafter, `auto` goes up to the most that it can make.
        auto_goes_higher = fixed <= max(CHOICES) or Options(**options).drafts_blocks
        most = AUTO if AUTO in workload.drafts and auto_goes_higher else fixed
        options["num_speculative_tokens"] = most
        if config := options.get("speculative_config"):
            options["speculative_config"] = config | {"num_speculative_tokens": most}
    options.setdefault("max_num_seqs", max(workload.batch_sizes))

    claim_gpu_memory(Options(**options).gpu_memory_utilization)
    bandwidth = read_bandwidth()  # This comes first, as the engine leaves a GPU no room for it.
    llm = LLM(**options)
    require_int("--prefill-tokens", workload.prefill_tokens, 1, llm.max_model_len - 1)
    require_int("--context", workload.context or 1, 1, llm.max_model_len - 1)
    engine = engine_of(llm)
    setup = engine.setup
    if not workload.drafts:
        workload = replace(workload, drafts=[0, engine.k] if engine.k else [0])

    about = {
        "model": options.get("model", "demo"),
        "weights": "random" if random_weights else "loaded",
        "dtype": setup.dtype,
        "kernels": str(setup.kernels),
        "device": _device_name(),
        "tensor_parallel_size": setup.mesh.size if setup.mesh else 1,
        "read_bandwidth": f"{bandwidth / 1e9:.1f} GB/s",
        "jax": jax.__version__,
    }
    baseline = None
    if transformers:
        folder = engine.options.folder(weights=not random_weights)
        baseline = TransformersTimer(folder, setup.dtype, random_weights)
        about["transformers"] = baseline.version
    rows = time_engine(llm, baseline, workload, bandwidth)
    report = _report(about, rows, workload, json_file)

    if profiled:  # This comes last, so that the timings are saved even if the profiler fails.
        profiles = profile_engine(llm, workload)
        for profile in profiles:
            _show_profile(profile)
        write_json(json_file, report | {"profiles": [asdict(profile) for profile in profiles]})


def _bench_server(
    url: str, api_key: str | None, model: str | None, workload: Workload, json_file: Path | None
) -> None:
    # These import httpx, which timing the engine must not need.
    from mtp_jax.tools.bench.server_timer import ServerTimer
    from mtp_jax.utils.endpoint import connect

    endpoint = connect(url, api_key, model)
    rows = time_server(ServerTimer(endpoint), workload)
    _report({"url": endpoint.shown_url, "model": endpoint.model}, rows, workload, json_file)


def _device_name() -> str:
    device = jax.devices()[0]
    if device.platform == "cpu":
        return f"{os.cpu_count()} {platform.machine()} cores"
    return device.device_kind


def _report(
    about: dict[str, Any], rows: list[Measurement], workload: Workload, json_file: Path | None
) -> dict[str, Any]:
    """Print the timings and save them. Return what was saved."""
    facts = [f"{key.replace('_', ' ')}: {value}" for key, value in about.items()]
    console().print(inert(", ".join(facts)))
    _show_rows(rows, workload)
    if workload.acceptance is not None and any(workload.drafts):
        console().print(f"* With a simulated acceptance of {workload.acceptance:g}.")
    if any(row.floor_speed for row in rows):
        console().print("The roofline is the speed if a step cost nothing but its memory traffic.")
    report = about | {"workload": asdict(workload), "rows": [asdict(row) for row in rows]}
    write_json(json_file, report)
    return report


def _show_rows(rows: list[Measurement], workload: Workload) -> None:
    """Print the table, without the columns that no row fills."""
    cells = [_cells(row, workload) for row in rows]
    columns = [name for name in _COLUMNS if any(name in line for line in cells)]
    show_table(columns, [[line.get(name, "") for name in columns] for line in cells])


def _cells(row: Measurement, workload: Workload) -> dict[str, object]:
    work = f"prefill {workload.prefill_tokens}" if row.work == "prefill" else row.work
    if row.simulated_acceptance is not None:
        work += "*"
    cells: dict[str, object] = {"work": work, "batch": row.batch, "tokens/s": f"{row.speed:.1f}"}
    if row.work == "decode" and row.k is not None:
        cells["k"] = row.k
    if row.tokens_per_step:
        cells["tokens/step"] = f"{row.tokens_per_step:.2f}"
    if row.outside_shortlist is not None:
        cells["outside shortlist"] = f"{row.outside_shortlist:.0%}"
    if row.floor_speed:
        cells["roofline"] = f"{row.floor_speed:.1f}"
        cells["of roofline"] = f"{row.speed / row.floor_speed:.0%}"
    if row.transformers_speed:
        cells["transformers"] = f"{row.transformers_speed:.1f}"
        cells["speed-up"] = f"{row.speed / row.transformers_speed:.2f}x"
    return cells


def _show_profile(profile: Profile) -> None:
    total = sum(kernel.microseconds for kernel in profile.kernels)
    launches = sum(kernel.launches for kernel in profile.kernels)
    console().print(
        f"A decode step at batch {profile.batch} with k = {profile.k} spends {total:,.0f} us in "
        f"{launches:,.0f} launches:"
    )
    rows = [
        (
            kernel.scope,
            kernel.kernel,
            f"{kernel.launches:g}",
            f"{kernel.microseconds:,.1f}",
            f"{kernel.microseconds / total:.1%}",
        )
        for kernel in profile.kernels
    ]
    show_table(["scope", "kernel", "launches", "us", "of the step"], rows)
    if profile.experts_read is not None:
        console().print(
            f"It reads {profile.experts_read:.1f} distinct experts in each layer, and the roofline "
            f"assumes {profile.experts_assumed:.1f}."
        )
