"""Other libraries' games as ours. Some draw from the global generators, and so would disturb each other."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class Draws:
    """One game's own state of Python's and NumPy's global generators."""

    def __init__(self, seed: int) -> None:
        self._python, self._numpy = random.Random(seed).getstate(), np.random.MT19937(seed)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        python, numpy = random.getstate(), _swap_numpy(self._numpy)
        random.setstate(self._python)
        try:
            yield
        finally:
            self._python, self._numpy = random.getstate(), _swap_numpy(numpy)
            random.setstate(python)


def _swap_numpy(generator: Any) -> Any:
    before = get_bit_generator()
    set_bit_generator(generator)
    return before
