"""A third task, k-hop lookup: follow a table from a symbol to the next, several times over.

python train.py code=examples/hops.py task=hops mode=thinking task.hops=3 out=runs/hops
python analyze.py code=examples/hops.py run=runs/hops
"""

from random import Random
from string import ascii_lowercase

import toylab


@toylab.register
class Hops(toylab.CustomTask):
    """The prompt lists what follows a, what follows b, and so on, and then where to start.

    prompt  c d b a | a
    trace   c b d
    answer  d
    """

    symbols: int = 8
    hops: int = 3

    def tokens(self) -> list[str]:
        return [*ascii_lowercase[: self.symbols], "|"]

    def sample(self, rng: Random) -> toylab.Problem:
        # One cycle through all symbols, so that no path comes back on itself early.
        cycle = rng.sample(range(self.symbols), self.symbols)
        table = [ascii_lowercase[cycle[(cycle.index(key) + 1) % self.symbols]] for key in range(self.symbols)]
        visited = [cycle[hop % self.symbols] for hop in range(self.hops)]
        trace = [table[key] for key in visited]
        return toylab.Problem([*table, "|", ascii_lowercase[cycle[0]]], answer=trace[-1], trace=trace, needles=visited)

    def as_text(self, problem: toylab.Problem) -> toylab.Problem:
        """For a pretrained model: "After a comes c. After b comes d. ... 3 steps after a comes" and " d"."""
        *table, _, start = problem.prompt
        facts = [[f"After {ascii_lowercase[key]} comes", f" {value}", ". "] for key, value in enumerate(table)]
        prompt = [*(piece for fact in facts for piece in fact), f"{self.hops} steps after {start} comes"]
        trace = [[" then", f" {symbol}"] for symbol in problem.trace]
        return toylab.Problem(prompt, f" {problem.answer}", trace, needles=[3 * key + 1 for key in problem.needles])
