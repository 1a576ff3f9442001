"""From options to a running engine. What can be refused without the weights is refused first."""

from mtp_jax.checkpoint.folder import find_folder, read_config
from mtp_jax.checkpoint.load import load_weights, random_weights
from mtp_jax.engine.capacity import plan_capacity
from mtp_jax.engine.loop import Engine
from mtp_jax.engine.options import Options
from mtp_jax.engine.programs import use_compilation_cache
from mtp_jax.engine.runner import Runner
from mtp_jax.engine.state import Setup
from mtp_jax.ops.kernels import choose_kernels
from mtp_jax.text.frontend import Frontend

DEFAULT_DRAFTS = 2


def build_engine(options: Options) -> Engine:
    use_compilation_cache()
    random, k = options.load_format == "dummy", options.num_speculative_tokens
    folder = find_folder(options.model, weights=not random)
    config = read_config(folder, options.hf_overrides)
    if (options.max_model_len or 0) > config.context_length:
        raise ValueError(
            f"max_model_len={options.max_model_len} exceeds the model's context of "
            f"{config.context_length}"
        )
    kernels, frontend = choose_kernels(options.kernels, config), Frontend(folder, config.vocab_size)
    if random:
        weights = random_weights(config, options.dtype)
    else:
        config, weights = load_weights(folder, config, options.dtype, k)
    setup = Setup(config, options.dtype, kernels)
    return Engine(
        Runner(setup, weights, plan_capacity(options, setup, weights)),
        frontend,
        k=DEFAULT_DRAFTS * config.has_head if k is None else k,
        processed_logprobs=options.logprobs_mode == "processed_logprobs",
    )
