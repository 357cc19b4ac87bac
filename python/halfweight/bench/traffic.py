"""The lengths and the arrival times of a benchmark's requests. They are seeded, so every engine gets the same."""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple


class Lengths(NamedTuple):
    prompt: int
    output: int


def chat_lengths() -> Iterator[Lengths]:
    """Log-normal, as the turns of real chats are: about 300 tokens in and 230 out, and at most 2000 and 800."""
    source = random.Random(1)

    def draw(sigma: float, most: int) -> int:
        return min(most, 8 + int(source.lognormvariate(5.2, sigma)))

    while True:
        yield Lengths(draw(1.0, 2000), draw(0.7, 800))


def poisson_arrivals(rate: float) -> Iterator[float]:
    """The seconds from the first request to each, if `rate` of them a second arrive independently of each other."""
    source = random.Random(2)
    return itertools.accumulate((source.expovariate(rate) for _ in itertools.count()), initial=0.0)
