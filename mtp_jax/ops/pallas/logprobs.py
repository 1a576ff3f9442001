"""The `score` kernel: a token's log-probability and rank, and the most likely tokens.

The grid has one program for each row, which returns at once if the row is not wanted. A program
reads only its own row, in chunks of a fixed size, so it is batch-invariant.
"""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.logprobs import MAX_LOGPROBS, Scores
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import Ref, load_strided
from mtp_jax.ops.pallas.vocabulary import CHUNK, RUN, best_run, padded, run_maxima, sum_over


@jit("interpret")
def score(
    logits: Float32[Array, "rows vocab"],
    tokens: Int32[Array, " rows"],
    wanted: Bool[Array, " rows"],
    *,
    interpret: bool,
) -> Scores:
    rows, vocab = logits.shape
    count = min(MAX_LOGPROBS, vocab)

    def score(logits: Ref, maxima: Ref, tokens: Ref, *outs: Ref) -> None:
        logprob, rank, top_tokens, top_logprobs = outs
        row = lax.axis_index("row")
        width = logits.shape[1]

        @pl.when(tokens[row] >= 0)
        def _() -> None:
            run_max = load_strided(maxima.at[row])
            row_max = run_max.max()
            row_sum = partial(sum_over, logits.at[row], pl.cdiv(vocab, CHUNK))
            log_mass = no_fma(jnp.log(row_sum(lambda x: no_fma(jnp.exp(x - row_max)))))

            def normalised(x: Array) -> Array:
                return no_fma(x - row_max) - log_mass

            def take_best(place: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, ...]:
                """Output the next most likely token, and lower its run's maximum past it."""
                run_max, last_best, last_token = carry
                best, run = best_run(run_max, width // RUN)
                values = normalised(load_strided(logits.at[row, pl.ds(run * RUN, RUN)]))
                ids = run * RUN + mosaic.strided_iota(RUN)
                after = jnp.where(best == last_best, last_token, -1)  # Ties go in order of id.
                token = jnp.where((values == best) & (ids > after), ids, vocab).min()
                top_tokens[row, place] = jnp.minimum(token, vocab - 1)
                top_logprobs[row, place] = best
                remaining = (values < best) | ((values == best) & (ids > token))
                next_best = jnp.where(remaining, values, -jnp.inf).max()
                run_max = jnp.where(mosaic.strided_iota(len(run_max)) == run, next_best, run_max)
                return run_max, best, token

            token_logprob = normalised(logits[row, tokens[row]])
            more_likely = row_sum(
                lambda x: jnp.where(normalised(x) > token_logprob, jnp.ones_like(x), 0.0)
            )
            logprob[row] = token_logprob
            rank[row] = 1 + more_likely.astype(jnp.int32)
            start = normalised(run_max), jnp.float32(jnp.inf), jnp.int32(-1)
            lax.fori_loop(0, count, take_best, start)

    outputs = (
        mosaic.floats(rows),
        mosaic.integers(rows),
        mosaic.integers(rows, count),
        mosaic.floats(rows, count),
    )
    padded_logits = padded(logits)
    kernel = mosaic.launch(score, outputs, {"row": rows}, interpret=interpret)
    results = kernel(padded_logits, run_maxima(padded_logits), jnp.where(wanted, tokens, -1))
    return Scores(tokens, jnp.isfinite(logits).all(1), *results)
