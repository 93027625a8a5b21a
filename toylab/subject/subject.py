"""Runs and continues examples under conditions, within a memory budget."""

import copy
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from toylab.budget import Budget
from toylab.subject import generation
from toylab.subject.arguments import names
from toylab.subject.backend import Backend
from toylab.subject.branches import Branches
from toylab.subject.checks import (
    checked_conditions,
    checked_continuations,
    checked_decoding,
    checked_examples,
    checked_reads,
)
from toylab.subject.errors import BadRequest
from toylab.subject.interventions import EVERYWHERE, Condition, Head, Onward, Positions, Read
from toylab.subject.journal import Journal, Tensors
from toylab.subject.output_spans import Outputs, generate_following_spans
from toylab.subject.places import ABSENT, padded, unpadded
from toylab.subject.plan import Plan
from toylab.subject.prefix import Prefix, Prefixes, PromptMemory
from toylab.subject.schedule import schedule
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding, Task

USUAL_OUTPUT = 16

Continuations = Sequence[Sequence[Sequence[int]]]
"""For each example, sequences of tokens that could follow it."""
Work = Callable[[Branches], Tensors]


class Subject:
    """A model under study, toy or pretrained. It has `layers`, `heads`, `width`, `vocabulary_size` and `sites`.

    Args:
        backend: The model. `load_run(...).subject` and `load_pretrained(...).subject` come with theirs.
        memory_mb: Bounds a pass's working memory, down to one example at a time. 256 on a CPU, 4,096 on a GPU.
        journal: Keeps finished passes on disk.

    >>> import toylab
    >>> run = toylab.load_run("reference/counting/thinking")
    >>> examples = run.task.examples("evaluation")[:2]
    >>> states = run.subject.run(examples, {"x": toylab.Read("resid_post", "answer_query", 1)})["x"]
    >>> states.shape == (2, 1, run.subject.width)
    True
    """

    limit = ""

    def __init__(self, backend: Backend, memory_mb: float | None = None, journal: Journal | None = None) -> None:
        self.backend, self._journal = backend, journal
        self.layers = range(1, backend.layers + 1)
        self.reaching_layers = range(1, backend.last_writer)
        """The layers after which a state can still reach other tokens."""
        self.heads = [Head(layer, head) for layer in self.layers for head in range(1, backend.heads + 1)]
        self.heads_per_layer, self.width, self.vocabulary_size = backend.heads, backend.width, backend.vocabulary_size
        self.max_positions, self.device = backend.max_positions, backend.device
        self.sites = [site for site in backend.sites if self._layers_with(site)]
        """The sites that this model has."""
        self.budget = Budget.on(backend.device, memory_mb)
        self._memory: PromptMemory | None = None

    def run(self, examples: Sequence[Example], reads: Mapping[str, Read], edits: Condition = ()) -> dict[str, Tensor]:
        """Run the examples, outputs included, and read activations.

        Args:
            examples: The inputs, of any lengths.
            reads: What to read, under names of your choice.
            edits: Changes to make, in order. A read sees those at its own site.

        Returns:
            For each name, `[example, position, ...]`.

        >>> run = toylab.load_run("reference/counting/thinking")
        >>> examples = run.task.examples("evaluation")[:2]
        >>> silence = toylab.zero_heads([toylab.Head(1, 2)], "needle")
        >>> z = run.subject.run(examples, {"z": toylab.Read("z", "needle", 1)}, silence)["z"]
        >>> z[0, 0].any(dim=-1).tolist()[:3]  # Whether each head has an output at the first needle.
        [True, False, True]
        """
        return {name: values[0] for name, values in self.run_each(examples, reads, [edits]).items()}

    def run_each(
        self, examples: Sequence[Example], reads: Mapping[str, Read], conditions: Sequence[Condition]
    ) -> dict[str, Tensor]:
        """`run` under many conditions. What they share is computed once.

        Args:
            examples, reads: As for `run`.
            conditions: Lists of edits. An empty one is the clean run.

        Returns:
            For each name, `[condition, example, position, ...]`.

        >>> run = toylab.load_run("reference/counting/thinking")
        >>> examples = run.task.examples("evaluation")[:2]
        >>> conditions = [[], toylab.zero_heads(run.subject.heads[:1], "needle")]
        >>> run.subject.run_each(examples, {"y": toylab.Read("logits", "answer_query")}, conditions)["y"].shape
        torch.Size([2, 2, 1, ...])
        """
        examples, reads = checked_examples(examples, self.backend), checked_reads(reads, self.backend)
        plan = self._plan(examples, checked_conditions(conditions, examples, self.backend), reads)
        self._check_rules(plan, lambda _: [[()]] * len(examples))
        return self._gather(plan, "read", _read)

    def read_all(
        self,
        examples: Sequence[Example],
        edits: Condition = (),
        sites: Iterable[str] | None = None,
        where: Positions = EVERYWHERE,
    ) -> dict[tuple[str, int], Tensor]:
        """Read every site of every layer at every position.

        Args:
            examples, edits: As for `run`.
            sites: Read only these.
            where: Read only at this place.

        Returns:
            For each `(site, layer)`, `[example, position, ...]`. Sites outside the blocks are under layer 0.

        >>> run = toylab.load_run("reference/counting/thinking")
        >>> examples = run.task.examples("evaluation")[:2]
        >>> list(run.subject.read_all(examples, sites=["logits", "neurons"]))
        [('logits', 0), ('neurons', 1), ('neurons', 2), ...]
        """
        sites = self.sites if sites is None else names(sites, "sites")
        # A site that no layer has is still asked for, so that it is refused with the reason.
        wanted = [(site, layer) for site in sites for layer in self._layers_with(site) or [1]]
        where = Read("embed", where).where  # A generator of positions can be read only once.
        reads = {f"{site} {layer}": Read(site, where, layer) for site, layer in wanted}
        readings = self.without_journal().run(examples, reads, edits)
        return {(read.site, read.layer): readings[name] for name, read in reads.items()}

    def score_each(
        self, examples: Sequence[Example], continuations: Continuations, conditions: Sequence[Condition]
    ) -> Float[Tensor, "condition example continuation"]:
        """Score given continuations, under many conditions.

        Args:
            examples: The inputs. A continuation follows all of an example's tokens.
            continuations: For each example, sequences of token ids.
            conditions: Lists of edits. An empty one is the clean run.

        Returns:
            The log-probability of each whole continuation, as `[condition, example, continuation]`, with NaN where an
            example has fewer continuations than another.

        >>> run = toylab.load_run("reference/counting/thinking")
        >>> examples = run.task.examples("evaluation")[:2]
        >>> outputs = [example.output for example in examples]
        >>> run.subject.score_each([examples[0].prompt()], [outputs], [[]]).argmax().item()  # Its own is likelier.
        0
        """
        examples = checked_examples(examples, self.backend)
        continuations = checked_continuations(continuations, examples, self.backend)
        conditions = checked_conditions(conditions, examples, self.backend, growing=True)
        counts = torch.tensor([len(options) for options in continuations])
        is_given = torch.arange(int(counts.max())) < counts[:, None]
        given = padded([tokens for options in continuations for tokens in options], ABSENT)
        table = given.new_full((*is_given.shape, given.shape[1]), ABSENT)
        table[is_given] = given

        def score(branches: Branches) -> Tensors:
            scores = generation.score(branches, branches.run_examples(), table[branches.examples])
            return {"score": scores.transpose(0, 1)}

        plan = self._plan(examples, conditions, {}, new_tokens=table.shape[2] - 1)
        self._check_rules(plan, lambda _: [[tokens[:-1] for tokens in options] for options in continuations])
        return self._gather(plan, f"score {table.tolist()}", score)["score"].masked_fill(~is_given, math.nan)

    def generate(
        self, examples: Sequence[Example], decoding: Decoding, edits: Condition = (), *, task: Task | None = None
    ) -> Outputs:
        """Continue the examples.

        Args:
            examples: The inputs. To start from the prompt, pass `example.prompt()`.
            decoding: How many tokens to write, which end an output, and how each is chosen.
            edits: Changes to make while the model reads and writes.
            task: If given, it finds the spans that edits name among the generated tokens too.

        Returns:
            The tokens that follow each example, up to and including a stop token, or until the context is full.

        >>> run = toylab.load_run("reference/counting/thinking")
        >>> examples = run.task.examples("evaluation")[:2]
        >>> run.subject.generate([examples[0].prompt()], run.task.decoding) == [examples[0].output]
        True
        """
        return self.generate_each(examples, decoding, [edits], task=task)[0]

    @torch.no_grad()
    def generate_each(
        self,
        examples: Sequence[Example],
        decoding: Decoding,
        conditions: Sequence[Condition],
        *,
        task: Task | None = None,
    ) -> list[Outputs]:
        """`generate` under many conditions.

        Args:
            examples, decoding, task: As for `generate`.
            conditions: Lists of edits. An empty one is the clean run.

        Returns:
            The tokens, as `[condition][example]`.

        >>> run = toylab.load_run("reference/counting/thinking")
        >>> examples = run.task.examples("evaluation")[:2]
        >>> conditions = [[], toylab.zero_heads(run.subject.heads, toylab.EVERYWHERE)]
        >>> clean, deaf = run.subject.generate_each([examples[1].prompt()], toylab.Decoding(4), conditions)
        >>> clean == deaf
        False
        """
        examples, decoding = checked_examples(examples, self.backend), checked_decoding(decoding)
        conditions = checked_conditions(conditions, examples, self.backend, growing=True, awaiting=task is not None)
        if task is None:
            return self._generate(examples, decoding, conditions)

        def once(marked: Sequence[Example], edits: Condition, awaited: Collection[str]) -> Outputs:
            return self._generate(marked, decoding, [edits], awaited)[0]

        return [generate_following_spans(once, task, examples, edits) for edits in conditions]

    @torch.no_grad()
    def generate_and_follow(
        self, examples: Sequence[Example], decoding: Decoding, continuations: Sequence[Sequence[int]]
    ) -> tuple[Outputs, Float[Tensor, "example width"]]:
        """`generate`, and the last state after each example and its own continuation, with each example run once."""
        examples, decoding = checked_examples(examples, self.backend), checked_decoding(decoding)
        table = padded(continuations, ABSENT)

        def both(branches: Branches) -> Tensors:
            states = followed = branches.run_examples()
            tokens = table[branches.examples]
            if (given := tokens[:, 0] != ABSENT).any():
                with branches.detour():
                    followed = branches.run_more(tokens).where(given[:, None, None].to(states.device), states)
            return {"states": followed[:, 0].float().cpu(), "tokens": generation.generate(branches, states, decoding)}

        plan = self._plan(examples, [[]], {}, max(table.shape[1], min(decoding.max_tokens, USUAL_OUTPUT)))
        results = [result for _, _, result in self._passes(plan, f"{_purpose(decoding)} {table.tolist()}", both)]
        outputs = [output for result in results for output in unpadded(result["tokens"][:, 0])]
        return outputs, torch.cat([result["states"] for result in results])

    @torch.no_grad()
    def unembed(self, states: Float[Tensor, "*token width"]) -> Float[Tensor, "*token vocabulary"]:
        """Put states through the last norm and the output layer.

        Args:
            states: Of the residual stream, after any layer.

        Returns:
            The logits that they would give after the last layer.

        >>> run = toylab.load_run("reference/counting/thinking")
        >>> examples = run.task.examples("evaluation")[:2]
        >>> read = run.subject.read_all(examples, sites=["resid_post", "logits"], where="answer_query")
        >>> last = read["resid_post", run.subject.layers[-1]]
        >>> run.subject.unembed(last).allclose(read["logits", 0], atol=1e-4)
        True
        """
        states = torch.as_tensor(states)
        if states.shape[-1:] != (self.width,):
            raise BadRequest(f"A state of the stream has {self.width} numbers, and these are {list(states.shape)}.")
        return self.backend.unembed(states.to(self.device, torch.float32)).float().cpu()

    def chunks(self, count: int, numbers: int) -> list[slice]:
        """Slices over `count` things, so that a slice's things fit the memory budget at `numbers` floats each."""
        return self.budget.chunks(count, numbers)

    def repeatable(
        self, examples: Sequence[Example], reads: Mapping[str, Read], conditions: Sequence[Condition]
    ) -> list[tuple[list[int], slice, Callable[[], Tensors]]]:
        """`run_each` in parts that keep their prefixes, for edits whose values are being optimised in place.

        Each part has its conditions, its examples, and a function that runs it.
        """
        examples, reads = checked_examples(examples, self.backend), checked_reads(reads, self.backend)
        plan = self._plan(examples, checked_conditions(conditions, examples, self.backend), reads)
        groups, batches = schedule(plan, self.budget)
        prefixes = map(Prefixes(plan, self._memory).of, batches)

        def run(prefix: Prefix, group: list[int]) -> Tensors:
            return _read(Branches(prefix, group))

        return [(group, p.rows, functools.partial(run, p, group)) for p in prefixes for group in groups]

    def without_journal(self) -> "Subject":
        """For reads that are too bulky to be worth keeping."""
        other = copy.copy(self)
        other._journal = None
        return other

    def remembering(self) -> "Subject":
        """A subject that keeps prompts' keys and values between calls, in as much memory again as a pass may take.

        The model must not change while it is in use.
        """
        other = copy.copy(self)
        other._memory = self._memory or PromptMemory(self.budget.numbers)
        return other

    def _layers_with(self, site: str) -> list[int]:
        if site not in self.backend.sites:
            return []
        layers = self.layers if self.backend.sites[site].in_blocks else [0]
        return [layer for layer in layers if site == "logits" or self.backend.why_not(site, layer) is None]

    def _plan(
        self,
        examples: Sequence[Example],
        conditions: Sequence[Condition],
        reads: Mapping[str, Read],
        new_tokens: int = 0,
        awaited: Collection[str] = (),
    ) -> Plan:
        cached = self._memory is not None
        return Plan(self.backend, examples, conditions, reads, new_tokens, awaited=awaited, cached=cached)

    def _generate(
        self,
        examples: Sequence[Example],
        decoding: Decoding,
        conditions: Sequence[Condition],
        awaited: Collection[str] = (),
    ) -> list[Outputs]:
        def work(branches: Branches) -> Tensors:
            return {"tokens": generation.generate(branches, branches.run_examples(), decoding)}

        plan = self._plan(examples, conditions, {}, min(decoding.max_tokens - 1, USUAL_OUTPUT), awaited)
        results: list[Outputs] = [[] for _ in conditions]
        for group, _, result in self._passes(plan, _purpose(decoding), work):
            for outputs in result["tokens"]:
                for condition, output in zip(group, unpadded(outputs), strict=True):
                    results[condition].append(output)
        self._check_rules(plan, lambda condition: [[output[:-1]] for output in results[condition]])
        return results

    def _check_rules(self, plan: Plan, following: Callable[[int], Continuations]) -> None:
        for condition, edits in enumerate(plan.conditions):
            for rule in (edit.where for edit in edits):
                if isinstance(rule, Onward) and rule.after is not None:
                    plan.places.check_rule(rule, following(condition))

    def _gather(self, plan: Plan, purpose: str, work: Work) -> Tensors:
        """The results of all passes, each `[branch, row, ...]`, as `[condition, example, ...]`."""
        results: Tensors = {}
        with torch.set_grad_enabled(any(edit.requires_grad for edit in plan.edits())):
            for group, rows, result in self._passes(plan, purpose, work):
                for name, values in result.items():
                    if name not in results:
                        results[name] = values.new_empty(len(plan.conditions), len(plan.examples), *values.shape[2:])
                    results[name][group, rows] = values
        return results

    def _passes(self, plan: Plan, purpose: str, work: Work) -> Iterator[tuple[list[int], slice, Tensors]]:
        """Do some work for each batch of examples and each group of conditions, unless the journal has its result."""
        groups, batches = schedule(plan, self.budget)
        journal = None if torch.is_grad_enabled() else self._journal
        request = f"{purpose} {plan.digest()}" if journal else ""
        prefixes = Prefixes(plan, self._memory)

        def compute(prefix: Callable[[], Prefix], group: list[int]) -> Tensors:
            return work(Branches(prefix(), group))

        for batch, rows in enumerate(batches):
            prefix = functools.cache(functools.partial(prefixes.of, rows))  # A journal may make it needless.
            for done, group in enumerate(groups, start=batch * len(groups) + 1):
                if journal is None:
                    yield group, rows, compute(prefix, group)
                else:
                    key = f"{request} {rows} {group}"
                    yield group, rows, journal.recall(key, functools.partial(compute, prefix, group))
                    journal.on_progress(done, len(batches) * len(groups))


def _read(branches: Branches) -> Tensors:
    branches.run_examples()
    return branches.readings


def _purpose(decoding: Decoding) -> str:
    return f"generate {replace(decoding, force=None)} {decoding.force is None}"
