"""`mtp-jax acceptance`: measures a drafter's acceptance rate and the speed-up that it gives.

The engine accepts a draft if it equals the target model's own sample under shared noise, which the
results call the `coupled` rule. They also give what two other rules would have accepted on the same
text: `rejection` and `greedy_drafts`, which rejection.py describes.
"""
