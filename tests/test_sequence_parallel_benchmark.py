import pytest

from benchmarks.cost_model import Shape
from benchmarks.sequence_parallel import priced_seconds
from infctx.bptt.split import EXCHANGE_TOKENS


@pytest.mark.slow
def test_a_million_tokens_are_priced_at_seven_times_the_speed_on_eight_gpus():
    shape, tokens = Shape("1.5B", 24, 2048, 1, 8192, grad_cp=False), 2**20  # What `auto` takes on 80 GB.
    one, eight = (priced_seconds(shape, tokens, ranks) for ranks in (1, 8))
    assert 7 < one / eight < 8
    extra_tokens_per_segment = (8 * eight / one - 1) * shape.length
    assert extra_tokens_per_segment == pytest.approx(EXCHANGE_TOKENS, rel=0.25)
