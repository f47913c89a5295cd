import pytest

from benchmarks.memory import measure


@pytest.mark.slow
def test_memory_does_not_grow_with_the_sample():
    (short, _), (long, _) = (measure("v7", length, []) for length in (8192, 131072))
    assert long < 1.15 * short
