"""A task with a curriculum: is the number of ones even or odd? Training lengthens the input as the model masters it.

python train.py code=examples/parity.py task=parity mode=thinking out=runs/parity
python analyze.py code=examples/parity.py run=runs/parity study=behavior 'test_on={length:32}' out=runs/parity-longer
"""

from itertools import accumulate
from random import Random

import toylab


@toylab.register
class Parity(toylab.CustomTask):
    """The prompt is a row of bits. The trace copies each bit, and gives the parity so far.

    prompt  1 0 1
    trace   1 odd, 0 odd, 1 even
    answer  even
    """

    length: int = 24
    grows = "length"

    def tokens(self) -> list[str]:
        return ["0", "1", "even", "odd"]

    def sample(self, rng: Random) -> toylab.Problem:
        bits = rng.choices([0, 1], k=self.length)
        parities = ["odd" if ones % 2 else "even" for ones in accumulate(bits)]
        trace = [[bit, parity] for bit, parity in zip(bits, parities, strict=True)]
        return toylab.Problem(bits, answer=parities[-1], trace=trace, needles=range(self.length))
