"""Poses the needles task to a model, and refuses at once any passage that cannot be built."""

from toylab.papers.counting.needles.haystack import Haystack
from toylab.papers.counting.needles.passage import PassageBuilder
from toylab.papers.counting.needles.settings import NeedlesMode, NeedlesSettings
from toylab.papers.counting.needles.task import NeedlesTask
from toylab.tasks.text_form import Audience, Posed, TextForm, Workload

TOKENIZERS_DIFFER = 2
"""By at most about this factor in how many tokens they make of a text."""


class NeedlesForm(TextForm):
    modes = ("nonthinking", "thinking", "bullet")
    chooses_trace = True
    shorter = "Lower task.lengths"

    def pose(self, settings: NeedlesSettings, mode: NeedlesMode, audience: Audience) -> Posed:
        audience.check_room(max(settings.lengths) // TOKENIZERS_DIFFER)
        builder = PassageBuilder(Haystack(settings.haystack, settings.split_seeds), audience.reference())
        task = NeedlesTask(settings, mode, audience.tokenizer, builder, audience.sampling, audience.on_progress)
        temperature = audience.sampling.temperature
        facts = {
            "haystack": builder.haystack.describe(),
            "lengths": ", ".join(map(str, settings.lengths)),
            "in tokens of": audience.reference_name,
            "mechanisms at": str(settings.studied_length),
            "question": f"{settings.question}, {settings.domain}{'' if settings.cue else ', no cue'}",
            "decoding": f"temperature {temperature:g}" if temperature else "greedy",
        }
        longest = 0
        for example in task.extremes(audience.mechanisms):
            if len(example.tokens) > longest:
                audience.check_room(longest := len(example.tokens))
        shared = builder.sharing(settings.all_seeds, max(settings.lengths))
        grid = _workload(task, settings, settings.lengths)
        studied = _workload(task, settings, (settings.studied_length,))
        return Posed(task, facts, longest, grid, studied, [shared] if shared else [])


def _workload(task: NeedlesTask, settings: NeedlesSettings, lengths: tuple[int, ...]) -> Workload:
    """From the first seed's shortest passages, which stand for all."""
    shortest = min(settings.lengths)
    first = Workload.of([e for count in settings.counts for e in task.made(settings.all_seeds[0], count, shortest)])
    repeats = settings.seeds * len(lengths)
    longer = settings.seeds * first.inputs * sum(length - shortest for length in lengths)
    return Workload(repeats * first.inputs, repeats * first.read + longer, repeats * first.written)
