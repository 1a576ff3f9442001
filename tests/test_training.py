"""The trainer learns, leaves frozen weights alone, and resumes where it stopped."""

import numpy as np
import pytest
from tiny import CONFIGS

from mtp_jax.checkpoint.load import RandomCheckpoint
from mtp_jax.config import parse_config
from mtp_jax.training.losses import head_loss
from mtp_jax.training.trainer import Stage, train


@pytest.mark.thorough
def test_a_broken_off_run_resumes_to_the_same_weights(tmp_path):
    small = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    config = parse_config(CONFIGS["qwen3_5"]["text_config"] | small)
    start, losses = RandomCheckpoint(config, "float32").load(), []
    batches = np.random.default_rng(0).integers(8, size=(13, 2, 16))
    stage = Stage(head_loss, lambda path: path == "mtp.fc.weight", 12, 0.02, report_every=4)

    def run(name, batches):
        def report(step, metrics):
            losses.append(metrics["held_out_loss"])

        return train(config, start, stage, batches.__getitem__, batches[0], tmp_path / name, report)

    unbroken = run("unbroken", batches)
    with pytest.raises(IndexError):
        run("broken", batches[:6])
    resumed = run("broken", batches)
    assert losses[:3] == losses[3:]
    assert losses[2] < losses[0]
    for path, before in start.items():
        np.testing.assert_array_equal(resumed[path], unbroken[path])
        assert np.array_equal(resumed[path], before) == (path != "mtp.fc.weight")
