"""Where the runs of models with random operators get their bits."""

import random

_source: random.Random = random.SystemRandom()


def fresh_bits() -> int:
    return _source.getrandbits(64)


def seed(number: int) -> None:
    """From now on, the process's runs draw the same numbers whenever they come in one order."""
    global _source
    _source = random.Random(number)
