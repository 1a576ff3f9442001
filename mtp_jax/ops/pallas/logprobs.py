"""`score` as a kernel. A program has one row, and returns at once if that is not wanted."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Bool, Float32, Int32

from mtp_jax.ops.dense import no_fma
from mtp_jax.ops.logprobs import MAX_LOGPROBS, Scores
from mtp_jax.ops.pallas import mosaic
from mtp_jax.ops.pallas.jit import jit
from mtp_jax.ops.pallas.mosaic import Ref, spread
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

    def score(logits: Ref, maxima: Ref, tokens: Ref, wanted: Ref, *outs: Ref) -> None:
        logprob, rank, top_tokens, top_logprobs = outs
        row = lax.axis_index("row")
        width = logits.shape[1]

        @pl.when(wanted[row] > 0)
        def _() -> None:
            tops = spread(maxima.at[row])
            top = tops.max()
            over_row = partial(sum_over, logits.at[row], width // CHUNK)
            log_mass = no_fma(jnp.log(over_row(lambda x: no_fma(jnp.exp(x - top)))))

            def normalised(x: Array) -> Array:
                return no_fma(x - top) - log_mass

            def take_best(place: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, ...]:
                tops, last_best, last_token = carry
                best, run = best_run(tops, width // RUN)
                values = normalised(spread(logits.at[row, pl.ds(run * RUN, RUN)]))
                ids = run * RUN + mosaic.numbered(RUN)
                after = jnp.where(best == last_best, last_token, -1)  # Ties go by their ids.
                token = jnp.where((values == best) & (ids > after), ids, vocab).min()
                top_tokens[row, place] = jnp.minimum(token, vocab - 1)
                top_logprobs[row, place] = best
                left = (values < best) | ((values == best) & (ids > token))
                next_best = jnp.where(left, values, -jnp.inf).max()
                return jnp.where(mosaic.numbered(len(tops)) == run, next_best, tops), best, token

            own = normalised(logits[row, tokens[row]])
            better = over_row(lambda x: jnp.where(normalised(x) > own, jnp.ones_like(x), 0.0))
            logprob[row] = own
            rank[row] = 1 + better.astype(jnp.int32)
            start = normalised(tops), jnp.float32(jnp.inf), jnp.int32(-1)
            lax.fori_loop(0, count, take_best, start)

    outputs = (
        mosaic.floats(rows),
        mosaic.integers(rows),
        mosaic.integers(rows, count),
        mosaic.floats(rows, count),
    )
    whole = padded(logits)
    launched = mosaic.launch(score, outputs, {"row": rows}, interpret=interpret)
    results = launched(whole, run_maxima(whole), tokens, wanted.astype(jnp.int32))
    return Scores(tokens, jnp.isfinite(logits).all(1), *results)
