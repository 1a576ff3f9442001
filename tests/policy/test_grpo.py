"""The example, run as a user would."""

import re
import subprocess
import sys

import pytest

from testkit import ROOT


@pytest.mark.thorough
def test_it_raises_the_reward_and_the_acceptance_on_held_out_prompts():
    command = [sys.executable, ROOT / "examples/grpo.py", "--train-head"]
    output = subprocess.check_output(command, text=True)
    before, after = re.findall(r"held-out reward ([\d.]+), drafts accepted (\d+)%", output)
    assert float(after[0]) > float(before[0]) + 0.1
    assert int(after[1]) > int(before[1])
    assert output.count(", 0 log-probabilities differ") == 20
