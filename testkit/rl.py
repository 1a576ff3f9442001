"""A few steps of reinforcement learning, in which the trainer must match the sampler."""

import jax
import numpy as np
import optax

from testkit.rig import chosen_logprobs, job


def bits(values):
    return np.asarray(values, np.float32).view(np.uint32).tolist()


def assert_on_policy(llm, policy, steps, lengths=(3, 70, 120), temperature=None, answer=9):
    """Each step samples other prompts, compares, and then updates the engine.

    The compared values are those of the very call that is differentiated, under a plain `jax.jit`.
    """
    optimiser = optax.adam(1e-3)

    @jax.jit
    def step(params, moments, batch):
        def loss(params):
            logprobs = policy.logprobs(params, batch, temperature=temperature)
            advantages = np.resize([1.0, -1.0], len(logprobs))[:, None]
            return -(logprobs * batch.mask * advantages).mean(), logprobs

        grads, logprobs = jax.grad(loss, has_aux=True)(params)
        updates, moments = optimiser.update(grads, moments)
        return optax.apply_updates(params, updates), moments, logprobs

    params = policy.params
    moments = optimiser.init(params)
    llm.update_weights(policy.weights(params))
    before = llm.score(job(9).ids)
    for number in range(steps + 1):
        sampling = {
            "logprobs": 0,
            "temperature": temperature or 1,
            "max_tokens": answer + number % 4,
        }
        jobs = [job(length, number, **sampling) for length in np.roll(lengths, number).tolist()]
        results = llm.generate([one.ids for one in jobs], [one.params for one in jobs])
        whole = [one.prompt_token_ids + one.outputs[0].token_ids for one in results]
        batch = policy.batch(whole, [len(one.prompt) for one in jobs])
        params, moments, logprobs = step(params, moments, batch)
        sampled = [value for one in results for value in chosen_logprobs(one.outputs[0])]
        assert bits(logprobs[batch.mask]) == bits(sampled), number
        llm.update_weights(policy.weights(params))
    assert bits(llm.score(job(9).ids)) != bits(before)
