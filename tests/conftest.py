import os
from functools import cache
from pathlib import Path

# Workers, and the processes that tests start, share compiled programs through this folder.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache" / "programs")

import pytest
from hypothesis import settings
from rig import Rig
from tiny import CONFIGS, write_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From a model type to the folder of its tiny checkpoint."""
    return cache(lambda kind: write_checkpoint(tmp_path_factory.mktemp(kind), CONFIGS[kind]))


@pytest.fixture(scope="session")
def rigs(checkpoint):
    return cache(lambda kind, dtype: Rig(checkpoint(kind), dtype=dtype))


@pytest.fixture
def rig(rigs):
    """A tiny Qwen3-Next in float32, where no rounding hides a small fault."""
    shared = rigs("qwen3_next", "float32")
    shared.reset()
    return shared
