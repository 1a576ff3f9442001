"""The helpers of the tests and the benchmarks. It is no part of the installed package."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
PUBLISHED = ROOT / "tests" / "published"
