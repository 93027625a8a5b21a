"""Where the count is held: what probes read, and what moves with a transplanted state."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from toylab.papers.counting.studies.claims.modes import nonthinking, thinking
from toylab.papers.counting.studies.geometry.figures import BASELINE_WORDS, TARGETS
from toylab.study import Claim, Quantity, Results, Rule, wording

Mode = Callable[..., Quantity]
INDEX, COUNT = TARGETS
LEAST_CARRIED = 0.25
"""A state that moves fewer answers than this has a say in them, and does not carry them."""


def _probe(mode: Mode, target: str, probe: str = "ncc") -> Quantity:
    return mode("chosen_layer", target=target, probe=probe, readout="probe")


def _beats_baselines(mode: Mode, target: str, probe: str = "ncc") -> tuple[Rule, ...]:
    return tuple(
        Rule(f"The probe beats {words}", mode("gain", target=target, probe=probe, readout=baseline), above=0)
        for baseline, words in BASELINE_WORDS.items()
    )


def _try_jittered(results: Results, group: str) -> str:
    position = results.select("chosen_layer", group=group, target=COUNT, probe="ncc", readout="position_only")
    return "task.trace=jittered parts the count from position" * bool((position["value"] > 0.9).all())


HOLDS_COUNT = Claim(
    "After a trace, the answer query holds the count",
    _probe(thinking, COUNT),
    paper="0.99",
    above=0.5,
    beyond=_beats_baselines(thinking, COUNT),
    caveat=_try_jittered,
)
EASIER = replace(
    HOLDS_COUNT,
    text="The final count is easier to decode with Thinking",
    paper="0.75 (99% against 24%)",
    minus=_probe(nonthinking, COUNT),
    above=0,
)
FINAL_OVER_RUNNING = replace(
    EASIER,
    text="Thinking separates the final count better than the running index",
    paper="0.68 (99% against 31%)",
    minus=_probe(thinking, INDEX),
)
NEEDLES_HOLD_INDEX = Claim(
    "Needle states encode the running index",
    _probe(nonthinking, INDEX, "ridge"),
    paper="R squared 0.91 and 0.83",
    above=0.5,
    beyond=_beats_baselines(nonthinking, INDEX, "ridge"),
)
COMPACT = Claim(
    "Trace items hold the running index more compactly than needles do",
    _probe(thinking, INDEX),
    paper="0.52 (98% against 46%)",
    minus=_probe(nonthinking, INDEX),
    above=0,
    beyond=_beats_baselines(thinking, INDEX),
)
_over_shuffled, *_over_rivals = _beats_baselines(nonthinking, COUNT)
NOISE_GROWS = Claim(
    "Without a trace, larger counts are harder to tell apart",
    nonthinking("noise_ratio", target=COUNT, part="noise"),
    paper="7.9 and 8.6",
    above=1,
    needs=(_over_shuffled,),
    beyond=tuple(_over_rivals),
)
MEANS_CLOSE_IN = Claim(
    "That is mainly because their means close in",
    nonthinking("noise_ratio", target=COUNT, part="closing over spreading"),
    paper="separation 0.06 and 0.11, spread 0.65 and 1.25",
    above=1,
    needs=(NOISE_GROWS,),
)
PRETRAINED_GEOMETRY = (NEEDLES_HOLD_INDEX, COMPACT, NOISE_GROWS, MEANS_CLOSE_IN)
TOY_GEOMETRY = (HOLDS_COUNT, EASIER, FINAL_OVER_RUNNING, *PRETRAINED_GEOMETRY)

_fitted = thinking("accuracy", target=COUNT, variant="as fitted", readout="ncc")
_by_position = thinking("accuracy", target=COUNT, variant="as fitted", readout="position only")
TRANSFER = (
    Claim(
        "Thinking's count readout carries over better to other needles",
        nonthinking("transfer_loss", target=COUNT),
        paper="0.15 and 0.15",
        minus=thinking("transfer_loss", target=COUNT),
        above=0,
        beyond=(Rule("The probe beats position alone", _fitted, minus=_by_position, above=0),),
        needs=(Rule("Thinking's probe reads the count", _fitted, above=0.5),),
    ),
    Claim(
        "Needle states are laid out alike without the cue",
        nonthinking("cka", target=INDEX, variant="no cue"),
        paper="0.9995 and 0.9996",
        above=0.9,
        needs=(NEEDLES_HOLD_INDEX,),
    ),
)


def _over(control: str, pairs: str = "all pairs") -> Quantity:
    return thinking("counter_effect", pairs=pairs, horizon=1, condition=control, scope="item")


def _same_character(control: str, results: Results, group: str) -> str:
    rows = results.select("counter_effect", group=group, **_over(control, "same character").keys)
    where = f"; between items of the same content, it is {wording.number(rows)}" if wording.has_value(rows) else ""
    return f"the item's content is copied too, and may be all that steers{where}"


def _late_state(mode: Mode, name: str, paper: str) -> Claim:
    own_count = Rule("It beats a state of the target's own count", mode("late_over_control"), above=0)
    text = f"A late answer state carries the answer, {name}"
    return Claim(text, mode("late_effect"), paper=paper, above=LEAST_CARRIED, beyond=(own_count,))


STEERS = Claim(
    "A counter state steers the trace",
    _over("self"),
    paper="0.383 [0.100, 0.660]",
    above=0,
    caveat=partial(_same_character, "self"),
)
NOT_A_PUSH = Claim(
    "It does so beyond a random push",
    _over("orthogonal"),
    paper="0.160 [0.042, 0.290]",
    above=0,
    needs=(STEERS,),
    caveat=partial(_same_character, "orthogonal"),
)
PROGRESS = Claim(
    "Progress moves without content",
    _over("self", "same character"),
    paper="not tested",
    above=0,
    beyond=(Rule("It beats a random push", _over("orthogonal", "same character"), above=0),),
)
GOES_ON = Claim(
    "A forward transplant steers the step after too",
    thinking("keeps_following", direction="forward", step=2),
    paper="24 of 24, and 20 of 21",
    above=0.5,
    needs=(STEERS,),
)
TOY_TRANSPLANT = (
    STEERS,
    NOT_A_PUSH,
    PROGRESS,
    GOES_ON,
    _late_state(thinking, "with Thinking", "1.00 (0% to 100%)"),
    _late_state(nonthinking, "without Thinking", "0.55 (20% to 75%)"),
)
PRETRAINED_TRANSPLANT = (
    replace(STEERS, paper="0.80 and 0.63"),
    replace(NOT_A_PUSH, paper="not tested"),
    GOES_ON,
    _late_state(thinking, "with Thinking", "Figure 5D"),
    _late_state(nonthinking, "without Thinking", "Figure 3D"),
)
