"""What is done with branches once the examples' own tokens have run: generating more, or scoring given ones."""

import itertools

import torch
from jaxtyping import Float, Int
from torch import Tensor

from toylab.subject.branches import Branches, LastStates
from toylab.subject.places import ABSENT, padded
from toylab.subject.sampling import choose_tokens
from toylab.tasks.task import Decoding


def generate(branches: Branches, states: LastStates, decoding: Decoding) -> Int[Tensor, "row branch token"]:
    """The tokens that follow, padded with `ABSENT`."""
    backend, examples = branches.plan.backend, branches.plan.examples
    numbers = branches.examples.tolist()
    outputs: dict[int, list[list[int]]] = {number: [[] for _ in range(branches.count)] for number in numbers}

    def unfinished(number: int, output: list[int]) -> bool:
        budget = min(decoding.max_tokens, backend.max_positions + 1 - len(examples[number].tokens))
        return not output or (output[-1] not in decoding.stop and len(output) < budget)

    for step in itertools.count(1):
        chosen = choose_tokens(backend.unembed(states), decoding.sampling, numbers, step).tolist()
        for number, tokens in zip(numbers, chosen, strict=True):
            for branch, output in enumerate(outputs[number]):
                if unfinished(number, output):
                    forced = decoding.force(examples[number], output) if decoding.force else None
                    tokens[branch] = tokens[branch] if forced is None else forced
                    output.append(tokens[branch])
        busy = [row for row, number in enumerate(numbers) if any(unfinished(number, out) for out in outputs[number])]
        if not busy:
            break
        if len(busy) <= len(numbers) // 2:  # Dropping rows copies the cache, so it waits until half can go.
            branches.keep_rows(torch.tensor(busy))
            numbers, chosen = [numbers[row] for row in busy], [chosen[row] for row in busy]
        states = branches.run_next(torch.tensor(chosen))
    return padded([output for row in outputs.values() for output in row], ABSENT).unflatten(0, (len(outputs), -1))


def score(
    branches: Branches, states: LastStates, options: Int[Tensor, "row option token"]
) -> Float[Tensor, "row branch option"]:
    """The log-probability of each of some continuations, which are padded with `ABSENT`."""

    def log_probabilities(states: LastStates, tokens: Int[Tensor, "row option"]) -> Tensor:
        every = branches.plan.backend.unembed(states).float().log_softmax(dim=2)
        index = tokens[:, None].expand(-1, branches.count, -1).to(every.device)
        return every.gather(2, index.clamp(min=0)).where(index != ABSENT, 0).cpu()

    totals = list(log_probabilities(states, options[:, :, 0]).unbind(2))
    for index, option in enumerate(options.unbind(1)):
        with branches.detour():
            for given, due in itertools.pairwise(option.unbind(1)):
                if (due != ABSENT).any():
                    states = branches.run_next(given.clamp(min=0)[:, None].expand(-1, branches.count))
                    totals[index] = totals[index] + log_probabilities(states, due[:, None])[:, :, 0]
    return torch.stack(totals, dim=2)
