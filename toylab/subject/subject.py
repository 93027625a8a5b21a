"""Runs and continues examples under conditions, within a memory budget."""

import copy
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from toylab.budget import Budget
from toylab.subject import scoring
from toylab.subject.arguments import names
from toylab.subject.backend import Backend
from toylab.subject.branches import Branches, LastStates
from toylab.subject.checks import (
    checked_conditions,
    checked_continuations,
    checked_decoding,
    checked_examples,
    checked_reads,
    edit_list,
)
from toylab.subject.errors import BadRequest
from toylab.subject.generation import Output, Writer
from toylab.subject.interventions import EVERYWHERE, Condition, Head, Onward, Positions, Read
from toylab.subject.journal import Journal, Tensors
from toylab.subject.output_spans import SpanFollower
from toylab.subject.places import ABSENT, Places, padded, unpadded
from toylab.subject.plan import Plan
from toylab.subject.prefix import Prefix, PromptMemory
from toylab.subject.resuming import CleanRuns
from toylab.subject.runner import Runner, Work
from toylab.subject.schedule import is_large, schedule
from toylab.subject.sequential import branches_of
from toylab.tasks.example import Example
from toylab.tasks.task import Decoding, Task

USUAL_OUTPUT = 16

Continuations = Sequence[Sequence[Sequence[int]]]
"""For each example, sequences of tokens that could follow it."""
Outputs = list[Output]


class Subject:
    """A model under study, toy or pretrained. It has `layers`, `heads`, `width`, `vocabulary_size` and `sites`.

    Args:
        backend: The model. `load_run(...).subject` and `load_pretrained(...).subject` come with theirs.
        memory_mb: Bounds the working memory, down to one example at a time. By default a pass takes 256 for a small
            model on a CPU and otherwise 4,096, and generation uses the memory that is free.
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
        self.attention_layers = sorted(backend.rules)
        self.heads = [Head(layer, head) for layer in self.attention_layers for head in range(1, backend.heads + 1)]
        self.heads_per_layer, self.width, self.vocabulary_size = backend.heads, backend.width, backend.vocabulary_size
        self.max_positions, self.device = backend.max_positions, backend.device
        self.sites = [site for site in backend.sites if self.layers_with(site)]
        """The sites that this model has."""
        self.budget = Budget.on(backend.device, memory_mb, is_large(backend))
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
        return {name: values[0] for name, values in self.run_each(examples, reads, [edit_list(edits)]).items()}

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
        _check_rules(plan.places, plan.conditions, lambda _: [[()]] * len(examples))
        return self._gather(plan, "read", Branches.read_examples)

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
        wanted = [(site, layer) for site in sites for layer in self.layers_with(site) or [1]]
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
        table, is_given = scoring.as_table(continuations)

        def score(branches: Branches) -> Tensors:
            scores = scoring.score(branches, branches.run_examples(), table[branches.examples])
            return {"score": scores.transpose(0, 1)}

        plan = self._plan(examples, conditions, {}, new_tokens=table.shape[2] - 1)
        _check_rules(
            plan.places, plan.conditions, lambda _: [[tokens[:-1] for tokens in options] for options in continuations]
        )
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
        return self.generate_each(examples, decoding, [edit_list(edits)], task=task)[0]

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
        write = functools.partial(self._write, decoding)
        awaited: Collection[str] = ()
        if task is None:
            everyone = range(len(examples))
            written = write(examples, conditions, awaited, dict.fromkeys(everyone, ()))
            outputs = [[written[condition, example] for example in everyone] for condition in range(len(conditions))]
        else:
            follower = SpanFollower(task, examples, conditions)
            outputs = follower.generate(write)
            examples, conditions, awaited = follower.marked(), follower.conditions, follower.awaited
        places = Places(examples, awaited, growing=True)
        _check_rules(places, conditions, lambda index: [[output[:-1]] for output in outputs[index]])
        return outputs

    @torch.no_grad()
    def generate_and_follow(
        self, examples: Sequence[Example], decoding: Decoding, continuations: Sequence[Sequence[int]]
    ) -> tuple[Outputs, Float[Tensor, "example width"]]:
        """`generate`, and the last state after each example and its own continuation, with each example run once."""
        examples, decoding = checked_examples(examples, self.backend), checked_decoding(decoding)
        table = padded(continuations, ABSENT)

        writer = Writer(self.backend, examples, decoding)

        def both(branches: Branches) -> Tensors:
            states = followed = branches.run_examples()
            tokens = table[branches.examples]
            if (given := tokens[:, 0] != ABSENT).any():
                with branches.detour():
                    followed = branches.run_more(tokens).where(given[:, None, None].to(states.device), states)
            return {"states": followed.transpose(0, 1).float().cpu(), "tokens": _write_on(writer, branches, states)}

        plan = self._plan(examples, [[]], {}, max(table.shape[1], min(decoding.max_tokens, USUAL_OUTPUT)))
        subject = self.without_journal() if decoding.force else self
        results = subject._gather(plan, f"generate {decoding} {table.tolist()}", both)
        return unpadded(results["tokens"][0]), results["states"][0]

    @torch.no_grad()
    def generate_and_score(
        self,
        examples: Sequence[Example],
        decoding: Decoding,
        continuations: Continuations,
        conditions: Sequence[Condition],
    ) -> tuple[list[Outputs], Float[Tensor, "condition example continuation"]]:
        """`generate_each` of short outputs and `score_each`, with each example run once under each condition."""
        examples, decoding = checked_examples(examples, self.backend), checked_decoding(decoding)
        table, is_given = scoring.as_table(checked_continuations(continuations, examples, self.backend))
        conditions = checked_conditions(conditions, examples, self.backend, growing=True)
        writer = Writer(self.backend, examples, decoding)

        def both(branches: Branches) -> Tensors:
            states = branches.run_examples()
            scores = scoring.score(branches, states, table[branches.examples])
            return {"score": scores.transpose(0, 1), "tokens": _write_on(writer, branches, states)}

        plan = self._plan(examples, conditions, {}, max(table.shape[2], decoding.max_tokens) - 1)
        subject = self.without_journal() if decoding.force else self
        results = subject._gather(plan, f"generate {decoding} and score {table.tolist()}", both)
        outputs = list(map(unpadded, results["tokens"]))
        _check_rules(plan.places, plan.conditions, lambda index: [[output[:-1]] for output in outputs[index]])
        return outputs, results["score"].masked_fill(~is_given, math.nan)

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
        conditions = checked_conditions(conditions, examples, self.backend)
        plan = Plan(self.backend, examples, conditions, reads, cached=self._memory is not None, repeated=True)
        groups, batches = schedule(plan, self.budget)
        prefixes = map(self._runner(plan).prefixes.of, batches)

        def run(prefix: Prefix, group: list[int]) -> Tensors:
            return branches_of(prefix, group).read_examples()

        return [
            (group, rows, functools.partial(run, prefix, group))
            for rows, prefix in zip(batches, prefixes, strict=True)
            for group in groups
        ]

    def clean_runs(self, sites: Collection[tuple[str, int]]) -> CleanRuns:
        """Keeps the runs of inputs, for a search that edits these sites and layers again and again."""
        return CleanRuns(self.backend, self.budget, sites)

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

    def layers_with(self, site: str) -> list[int]:
        """The layers that have a site."""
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

    def _runner(self, plan: Plan) -> Runner:
        return Runner(plan, self.budget, self._journal, self._memory)

    def _gather(self, plan: Plan, purpose: str, work: Work) -> Tensors:
        with torch.set_grad_enabled(any(edit.requires_grad for edit in plan.edits())):
            return self._runner(plan).gather(purpose, work)

    def _write(
        self,
        decoding: Decoding,
        examples: Sequence[Example],
        conditions: Sequence[Condition],
        awaited: Collection[str],
        known: Mapping[int, Output],
    ) -> dict[tuple[int, int], Output]:
        """The outputs by condition and example, for the examples of which `known` has the first tokens, if any."""
        writer = Writer(self.backend, examples, decoding, known)
        plan = self._plan(writer.to_read(), conditions, {}, min(decoding.max_tokens - 1, USUAL_OUTPUT), awaited)
        return self._runner(plan).write(writer, list(known))


def _check_rules(places: Places, conditions: Sequence[Condition], following: Callable[[int], Continuations]) -> None:
    """`following` gives the tokens that were run after each example, under the condition with some index."""
    for index, edits in enumerate(conditions):
        for rule in (edit.where for edit in edits):
            if isinstance(rule, Onward) and rule.after is not None:
                places.check_rule(rule, following(index))


def _write_on(writer: Writer, branches: Branches, states: LastStates) -> Int[Tensor, "branch row token"]:
    """The outputs after examples that have been run, padded to the longest that is allowed."""
    batch = branches.examples.tolist()
    steps = writer.write([batch], lambda _: (branches, states), len(batch))
    written = {row.example: row.outputs for finished in steps for row in finished}
    outputs = padded([written[example][branch] for branch in range(branches.count) for example in batch], ABSENT)
    outputs = F.pad(outputs, (0, writer.decoding.max_tokens - outputs.shape[1]), value=ABSENT)
    return outputs.unflatten(0, (branches.count, len(batch)))
