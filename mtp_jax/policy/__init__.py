"""A differentiable model with the engine's exact bits, for reinforcement learning.

policy.py      `Policy`, the public class
parameters.py  the trainer's parameters, and the weights that they stand for
batch.py       packs sequences into blocks
forward.py     runs the model's layers in loops, and recomputes each for the backward pass
engine_ops.py  the engine's own operations, each with a backward pass
scores.py      the same for log-probabilities, with no logits for a whole sequence
head.py        the MTP head's loss on the policy's hidden states
files.py       saves checkpoints, and saves and loads adapters
"""
