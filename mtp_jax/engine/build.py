"""From options to a running engine. What can be refused without the weights is refused first."""

import threading
import warnings
from dataclasses import replace
from functools import cache, partial
from itertools import chain

import jax

from mtp_jax.checkpoint.folder import read_config
from mtp_jax.checkpoint.load import Checkpoint
from mtp_jax.checkpoint.random_weights import RandomCheckpoint
from mtp_jax.engine.disk_cache import use_compilation_cache
from mtp_jax.engine.engine import Engine
from mtp_jax.engine.kernel_selection import choose_kernels, require_kernels_fit_drafter
from mtp_jax.engine.loop import StepLoop
from mtp_jax.engine.memory.capacity import plan_capacity
from mtp_jax.engine.memory.devices import claim_gpu_memory, gpu_bytes, make_mesh
from mtp_jax.engine.memory.footprint import Footprint
from mtp_jax.engine.options import Options
from mtp_jax.engine.programs.setup import Setup
from mtp_jax.engine.runner import Runner
from mtp_jax.engine.scoring import Scorer
from mtp_jax.engine.weights import WeightStore
from mtp_jax.errors import InputError
from mtp_jax.ops.kernels import Kernels
from mtp_jax.ops.native import build as native_build
from mtp_jax.text.frontend import Frontend
from mtp_jax.utils.forking import require_not_forked

_MIN_SCORING_CONTEXT = 512


def build_engine(options: Options) -> Engine:
    runner, frontend = _load(options, promise=True)
    loop = StepLoop(
        runner,
        frontend,
        k=options.drafts if runner.capacity.footprint.can_draft else 0,
        processed_logprobs=options.logprobs_mode == "processed_logprobs",
    )
    return Engine(options, loop)


def build_scorer(options: Options) -> Scorer:
    """A model that only scores given tokens, and has no loop. It runs on any GPU."""
    return Scorer(*_load(options, promise=False))


def sized_for_scoring(options: Options, longest: int, context: int) -> Options:
    """These options with room for `longest` tokens of the model's `context`, and no drafts.

    Only a block drafter stays, whose cache a prefill must fill for its drafts to be compared.
    The room is a power of two, so that inputs of similar lengths find their programs compiled.
    """
    length = min(max(1 << (longest - 1).bit_length(), _MIN_SCORING_CONTEXT), context)
    options = replace(options, max_model_len=options.max_model_len or length)
    if options.drafts_blocks:
        return options
    return replace(options, num_speculative_tokens=0, speculative_config=None, drafter=None)


def _load(options: Options, *, promise: bool) -> tuple[Runner, Frontend]:
    require_not_forked()
    claim_gpu_memory(options.gpu_memory_utilization)
    use_compilation_cache()
    random = options.load_format == "dummy"
    dtype = options.dtype
    mesh = make_mesh(options.tensor_parallel_size)
    folder = options.folder(weights=not random)
    config = read_config(folder, options.hf_overrides)
    if options.drafts_blocks:  # The MTP head would only take memory and time.
        config = replace(config, has_head=False)
    if options.quantization and not config.quantization:
        raise InputError(
            f"quantization is {options.quantization!r:.40}, but the checkpoint is not quantised, "
            "and the engine does not quantise weights as it loads them"
        )
    frontend = Frontend(folder, config.vocab_size, options.chat_template)
    source = (
        RandomCheckpoint(options.with_expected_head(config), dtype)
        if random
        else Checkpoint.check(folder, config, dtype, options.needs_head)
    )
    tensors = source.tensors if isinstance(source, Checkpoint) else {}
    config = options.with_kv_cache(source.config, tensors)
    drafting = options.drafting(config)
    load_params = drafting.param_loader(random=random)
    wants_native = options.kernels == "auto" and jax.default_backend() != "gpu"
    native = wants_native and native_build.looks_possible()
    footprint = Footprint(
        config, source.formats, dtype, options.tensor_parallel_size, drafting, native
    )
    available = gpu_bytes(options.gpu_memory_utilization, options.tensor_parallel_size)
    capacity = plan_capacity(options, footprint, available)
    if options.enable_prefix_caching and not capacity.snapshots:
        warnings.warn(
            f"the prefix cache is off, as it has no room for a snapshot of "
            f"{footprint.snapshot_bytes:,} bytes; lower max_model_len, or raise "
            "prefix_cache_memory_bytes",
            stacklevel=4,
        )
    build = _native_build() if native else None
    kernels = (
        Kernels(native=True)
        if build
        else choose_kernels(options.kernels, footprint, promise=promise)
    )
    setup = Setup(footprint.shard, dtype, kernels, mesh, drafting)
    require_kernels_fit_drafter(kernels, footprint)
    everywhere = mesh and jax.NamedSharding(mesh, jax.P())
    params = load_params(partial(jax.device_put, device=everywhere, may_alias=False))
    weights = WeightStore(footprint.weights, kernels, mesh, footprint.rough_path)
    weights.replace(footprint.weights, chain(source.weights(mesh, native), params.items()))
    runner = Runner(setup, weights, capacity, build)
    if available is not None:  # Taken now, so that another engine on the card counts it as in use.
        jax.block_until_ready(runner.state)
    return runner, frontend


@cache
def _native_build() -> threading.Thread:
    """Start to build the C++ kernels, which takes seconds unless they are cached on disk."""
    thread = threading.Thread(target=native_build.load, name="native build")
    thread.start()
    return thread
