"""Every claim of the counting paper holds where it is true, and on none of its decoys."""

import pytest
from counting_cases import (
    EARLY,
    LATE,
    accuracies,
    altered,
    always_says_one,
    both,
    in_series,
    probes,
    run,
    training,
    transfers,
)
from planted import (
    broad_counter,
    found,
    jittered_counter,
    last_needle_counter,
    position_counter,
    targeted_counter,
    untrained_counter,
)
from proofs import Proof, unproven

from toylab.papers.counting.studies.steering import POSITIVE_CONTROL, STEP, STEP_CONTROL
from toylab.suite import suite_of

TOY, PRETRAINED = suite_of("counting").studies, suite_of("needles").studies
FAILS, UNDECIDED, CONFOUNDED, NOT_MEASURED = "does not hold", "undecided", "confounded", "not measured"
WHOLE = {"needs_successor": True, "guesses": True}


def untrained(study, mode):
    return run(study, untrained_counter, mode=mode)


def sets(where, **values):
    def change(rows):
        rows.loc[rows.eval(where), list(values)] = list(values.values())
        return rows

    return change


PERFECT, FALLING, CHANCE = (1, 1), (1, 0.2), (0.2, 0.2)
THINKING_LEADS = accuracies(thinking=(1, 1, 0.3), nonthinking=FALLING)
BEHAVIOR = [
    Proof(
        "Thinking counts better than Non-thinking",
        THINKING_LEADS,
        {
            accuracies(thinking=FALLING, nonthinking=PERFECT): FAILS,
            accuracies(thinking=PERFECT, nonthinking=PERFECT): FAILS,
            accuracies(thinking=(0.8, 0.8), nonthinking=(0.8, 0.8)): UNDECIDED,
            accuracies(thinking=(0.1, 0.1), nonthinking=(0, 0)): UNDECIDED,
        },
    ),
    Proof("Thinking counts reliably", run("behavior", targeted_counter), {accuracies(thinking=FALLING): FAILS}),
    Proof(
        "Non-thinking is unreliable at large counts",
        THINKING_LEADS,
        {run("behavior", broad_counter): UNDECIDED, always_says_one(): UNDECIDED},
    ),
    Proof(
        "Thinking's lead grows with the count",
        THINKING_LEADS,
        {
            accuracies(thinking=(1, 0.5), nonthinking=CHANCE): FAILS,
            accuracies(thinking=(0, 0), nonthinking=FALLING): NOT_MEASURED,
            accuracies(thinking=(0.5, 0.5), nonthinking=FALLING): CONFOUNDED,
        },
    ),
    Proof(
        "Thinking worsens in longer passages",
        THINKING_LEADS,
        {accuracies(thinking=(0.5, 0.5, -0.5)): FAILS, accuracies(thinking=PERFECT): UNDECIDED},
    ),
]


def heads_altered(model, change):
    """On both splits."""
    return altered("heads", model, "heads.csv heads_selection.csv", change)


def one_layer_earlier(rows):
    return rows.assign(layer=(rows["layer"] + 1) % 3 + 1)


def born_with(model):
    return altered("heads", model, "heads_initial.csv", lambda _: found(model, "heads").tables["heads.csv"])


BROAD, TARGETED = run("heads", broad_counter), run("heads", targeted_counter)
DIFFUSE, NO_BROAD_HEAD = run("heads", targeted_counter, diffuse=True), untrained("heads", "nonthinking")
NOT_BROAD = {NO_BROAD_HEAD: FAILS, run("heads", last_needle_counter): FAILS}
LOST_AT_FIVE = heads_altered(targeted_counter, sets("score == 'T_h' and needles == 5", picks=0.2))
NOT_TARGETED = {DIFFUSE: FAILS, untrained("heads", "thinking"): FAILS, LOST_AT_FIVE: FAILS}
HEADS = [
    Proof("Non-thinking retrieves broadly", BROAD, NOT_BROAD),
    Proof("Non-thinking develops broad retrieval", BROAD, NOT_BROAD | {born_with(broad_counter): FAILS}),
    Proof("Thinking retrieves one needle at a time", TARGETED, NOT_TARGETED),
    Proof("Thinking develops targeted retrieval", TARGETED, NOT_TARGETED | {born_with(targeted_counter): FAILS}),
    Proof(
        "Thinking develops successor-like attention",
        TARGETED,
        {born_with(targeted_counter): FAILS, untrained("heads", "thinking"): FAILS},
    ),
    Proof(
        "Broad retrieval is shallow",
        heads_altered(broad_counter, one_layer_earlier),
        {BROAD: FAILS, NO_BROAD_HEAD: NOT_MEASURED},
    ),
    Proof(
        "Targeted retrieval is deep",
        TARGETED,
        {heads_altered(targeted_counter, one_layer_earlier): FAILS, DIFFUSE: NOT_MEASURED},
    ),
]


def ablated(change, table="ablation.csv"):
    return both(TARGETED, altered("ablation", targeted_counter, table, change, **WHOLE))


def count_follows(rows):
    return rows.assign(final_correct=rows["correct"], final_valid=True)


def all_invalid(rows):
    return rows.assign(valid=rows["correct"])


def all_right(rows):
    return rows.assign(valid=True, correct=True)


def only_format_suffers(rows):
    """A few outputs turn invalid, and all others stay right."""
    broken = (rows["role"] == "selected") & (rows["input"] % 13 == 0)
    return rows.assign(valid=~broken, correct=~broken)


BROAD_ABLATED, TARGETED_ABLATED = run("ablation", broad_counter), run("ablation", targeted_counter, **WHOLE)
BREAKS_FORMAT = both(TARGETED, run("ablation", targeted_counter))
ABLATION = [
    Proof(
        "Targeted heads matter to the next needle",
        both(TARGETED, run("ablation", targeted_counter, stutters=True)),
        {
            both(
                TARGETED, altered("ablation", targeted_counter, "ablation_resampled.csv", all_right, stutters=True)
            ): UNDECIDED
        },
    ),
    Proof(
        "Broad heads matter to the answer",
        both(BROAD, BROAD_ABLATED),
        {
            both(NO_BROAD_HEAD, BROAD_ABLATED): NOT_MEASURED,
            both(BROAD, untrained("ablation", "nonthinking")): NOT_MEASURED,
        },
    ),
    Proof(
        "Targeted heads matter to the next needle",
        both(TARGETED, TARGETED_ABLATED),
        {
            ablated(all_invalid): NOT_MEASURED,
            both(DIFFUSE, TARGETED_ABLATED): NOT_MEASURED,
            ablated(sets("method == 'mean'", correct=True)): CONFOUNDED,
            ablated(only_format_suffers): CONFOUNDED,
            ablated(sets("role == 'control'", correct=False)): UNDECIDED,
            ablated(sets("role == 'control'", selected=1)): NOT_MEASURED,
        },
    ),
    Proof(
        "Targeted heads matter to the count",
        ablated(count_follows),
        {
            ablated(lambda rows: rows.assign(final_correct=True, final_valid=True)): UNDECIDED,
            ablated(lambda rows: rows.assign(final_correct=rows["correct"], final_valid=rows["correct"])): NOT_MEASURED,
        },
    ),
    Proof(
        "The successor-like head matters to the count",
        both(TARGETED, TARGETED_ABLATED),
        {
            BREAKS_FORMAT: FAILS,
            both(born_with(targeted_counter), TARGETED_ABLATED): NOT_MEASURED,
            ablated(all_invalid, "ablation_successor.csv"): NOT_MEASURED,
        },
    ),
]


def blocked(change):
    return altered("sources", targeted_counter, "sources.csv", change, **WHOLE)


READS, TURNS_INVALID = run("sources", targeted_counter, **WHOLE), run("sources", targeted_counter)
BLOCKING_IS_IDLE = blocked(all_right)
ANY_BLOCK_HARMS = blocked(sets("role != 'clean' and assay == 'answer'", correct=False))
SOURCES = [
    Proof("The next needle is read from the prompt", READS, {TURNS_INVALID: CONFOUNDED, BLOCKING_IS_IDLE: UNDECIDED}),
    Proof("The next needle depends on the trace", READS, {BLOCKING_IS_IDLE: UNDECIDED}),
    Proof(
        "The answer does not need the prompt's needles",
        READS,
        {
            blocked(sets("role == 'blocked'", correct=False)): FAILS,
            BLOCKING_IS_IDLE: UNDECIDED,
            ANY_BLOCK_HARMS: CONFOUNDED,
        },
    ),
]
FROM_TRACE = "The answer is read from the trace"
TOY_ONLY = [Proof(FROM_TRACE, TURNS_INVALID, {run("sources", targeted_counter, answers_from="position"): FAILS})]
PRETRAINED_ONLY = [Proof(FROM_TRACE, READS, {TURNS_INVALID: CONFOUNDED, ANY_BLOCK_HARMS: UNDECIDED})]

BLURRED, BY_POSITION = (("count", 0.5), ("index", 0.5)), (("position", 1),)
CLEARER, ALIKE = probes(nonthinking=BLURRED), probes()
PLACED = probes(thinking=BY_POSITION, nonthinking=BLURRED)
CLOSING = (("means", (1, 3, 4, 4.3, 4.5)),)
SPREADING = probes(nonthinking=(("spreads", (0.05, 0.05, 0.1, 0.4, 0.5)),))
JITTERED, POSITION_ONLY = run("geometry", jittered_counter), run("geometry", position_counter, mixed_lengths=False)
INDEXED = run("geometry", broad_counter)
GEOMETRY = [
    Proof("After a trace, the answer query holds the count", JITTERED, {POSITION_ONLY: CONFOUNDED}),
    Proof(
        "After a trace, the answer query holds the count",
        run("geometry", targeted_counter),
        {run("geometry", position_counter): UNDECIDED},
    ),
    Proof("The final count is easier to decode with Thinking", CLEARER, {PLACED: CONFOUNDED, ALIKE: FAILS}),
    Proof(
        "Thinking separates the final count better than the running index",
        probes(thinking=(("index", 0.5),)),
        {probes(thinking=(("index", 0.5), *BY_POSITION)): CONFOUNDED, probes(thinking=(("count", 0.5),)): FAILS},
    ),
    Proof("Needle states encode the running index", INDEXED, {probes(nonthinking=BY_POSITION): CONFOUNDED}),
    Proof(
        "Trace items hold the running index more compactly than needles do",
        CLEARER,
        {PLACED: CONFOUNDED, probes(thinking=BLURRED): FAILS},
    ),
    Proof(
        "Without a trace, larger counts are harder to tell apart",
        SPREADING,
        {
            probes(nonthinking=(("means", (1, 1.2, 1.5, 3, 5)),)): FAILS,
            probes(nonthinking=(*CLOSING, ("count", 0.2))): NOT_MEASURED,
            probes(nonthinking=(*CLOSING, *BY_POSITION)): CONFOUNDED,
        },
    ),
    Proof("That is mainly because their means close in", probes(nonthinking=CLOSING), {SPREADING: FAILS}),
    Proof(
        "Thinking's count readout carries over better to other needles",
        transfers(),
        {transfers(thinking=0.1): FAILS, transfers(position=1): CONFOUNDED},
    ),
    Proof(
        "Needle states are laid out alike without the cue",
        both(ALIKE, transfers()),
        {
            both(ALIKE, transfers(cka=0.5)): FAILS,
            both(probes(nonthinking=BY_POSITION), transfers()): CONFOUNDED,
        },
    ),
]


def countered(where, table="transplant_counter.csv transplant_alike.csv", **values):
    return altered("transplant", targeted_counter, table, sets(where, **values))


def late_state(name, model):
    def answered(change):
        return altered("transplant", model, "transplant_answer.csv", change)

    decoys = {
        answered(sets("layers_above == 1 and input % 10 > 0", agrees=False)): FAILS,
        answered(sets("donor == 'same count'", agrees=True)): CONFOUNDED,
    }
    return Proof(f"A late answer state carries the answer, {name}", run("transplant", model), decoys)


MOVES = run("transplant", targeted_counter)
STAYS = countered("condition == 'transplant'", follows_source=False)
ANY_PUSH = countered("condition == 'orthogonal'", follows_source=True)
CONTENT_ONLY = countered("same_character", follows_source=False)
TRANSPLANT = [
    Proof(
        "A counter state steers the trace",
        MOVES,
        {STAYS: UNDECIDED, countered("condition == 'clean'", follows_target=False): NOT_MEASURED},
    ),
    Proof("It does so beyond a random push", MOVES, {ANY_PUSH: UNDECIDED}),
    Proof("Progress moves without content", MOVES, {CONTENT_ONLY: UNDECIDED, ANY_PUSH: CONFOUNDED}),
    late_state("with Thinking", targeted_counter),
    late_state("without Thinking", broad_counter),
]


STEP_AFTER = "A forward transplant steers the step after too"
# The planted model counts its separators anew at each step.
PRETRAINED_ONLY += [
    Proof(STEP_AFTER, countered("step == 2", "transplant_steps.csv", follows_source=True), {MOVES: FAILS})
]
TOY_ONLY += [
    Proof(
        STEP_AFTER,
        countered("condition == 'transplant'", "transplant_two_steps.csv", follows_twice=True),
        {
            MOVES: FAILS,
            countered(
                "condition == 'transplant' and not first_moved", "transplant_two_steps.csv", follows_twice=True
            ): FAILS,
        },
    )
]


def restored(change):
    return altered("restoration", broad_counter, "restoration.csv", change)


def steered(at_the_needle, at_the_answer, counts=True, by_a_step=0):
    """How often each push moves the answer."""

    def change(rows):
        moved = {"count": at_the_needle, STEP: by_a_step, POSITIVE_CONTROL: at_the_answer, STEP_CONTROL: at_the_answer}
        return rows.assign(moved=rows["direction"].map(moved))

    pushes = altered("steering", last_needle_counter, "steering.csv", change)
    return both(INDEXED, RESTORED if counts else NOTHING_TO_RESTORE, pushes)


RESTORED, NOTHING_TO_RESTORE = run("restoration", broad_counter), untrained("restoration", "nonthinking")
PATHWAY = [
    Proof(
        "Shallow needle states restore the count",
        RESTORED,
        {NOTHING_TO_RESTORE: NOT_MEASURED, restored(sets("layer == 1", effect=0.4)): CONFOUNDED},
    ),
    Proof(
        "Deep needle states restore less",
        RESTORED,
        {NOTHING_TO_RESTORE: NOT_MEASURED, restored(sets("patch == 'needles'", effect=0.4)): FAILS},
    ),
    Proof(
        "A push on the last needle does not steer the answer",
        steered(0, 1),
        {steered(1, 1): FAILS, steered(0, 0): NOT_MEASURED, steered(0, 1, counts=False): NOT_MEASURED},
    ),
    Proof(
        "The answer needs the count's subspace",
        run("removal", last_needle_counter),
        {
            altered("removal", last_needle_counter, "removal.csv", sets("layer > 0", error=0.5)): FAILS,
            altered("removal", last_needle_counter, "removal.csv", sets("error > 0", valid=False)): NOT_MEASURED,
        },
    ),
    Proof(
        "Needles, retrieval and answer lie on one pathway",
        in_series(),
        {
            in_series(together=0.9): FAILS,
            in_series(restored=0.4, retrieval=0.5, answer=0.4, together=0.4, controls=(("S Ao", 0.1),)): CONFOUNDED,
            in_series(together=0.8, controls=(("S Ra Ao", 0.9),)): CONFOUNDED,
            in_series(together=0.2): CONFOUNDED,
            in_series(retrieval=0, together=0.4): FAILS,
            in_series(restored=0.6, retrieval=0.8, answer=0.9, together=0.9): NOT_MEASURED,
        },
    ),
]
TOY_ONLY += [
    Proof("A push on the last needle does not steer the answer", steered(0, 1), {steered(0, 1, by_a_step=1): FAILS})
]

DYNAMICS = [
    Proof(
        "Successor-like attention comes before targeted retrieval",
        both(TARGETED, training()),
        {
            both(TARGETED, training(successor=LATE, targeted=EARLY)): FAILS,
            both(TARGETED, training(successor=LATE)): UNDECIDED,
            both(DIFFUSE, training()): NOT_MEASURED,
        },
    ),
    Proof(
        "The count is decodable before it can be generated",
        both(JITTERED, training()),
        {
            both(JITTERED, training(count=LATE, accuracy=EARLY)): FAILS,
            both(JITTERED, training(count=(0.9,) * 5)): NOT_MEASURED,
            both(POSITION_ONLY, training()): CONFOUNDED,
        },
    ),
    Proof(
        "Running-index decoding falls late in training",
        training(),
        {
            training(index=(0.1, 0.2, 0.3, 0.4, 0.9)): FAILS,
            training(index=EARLY): FAILS,
            training(position=1): CONFOUNDED,
        },
    ),
]
PROOFS = [*BEHAVIOR, *HEADS, *ABLATION, *SOURCES, *GEOMETRY, *TRANSPLANT, *PATHWAY, *DYNAMICS]


@pytest.mark.parametrize("proof", PROOFS, ids=str)
def test_a_claim_holds_where_it_is_true_and_on_no_decoy(proof):
    suites = [s for s in (TOY, PRETRAINED) if any(c.text == proof.claim for study in s.values() for c in study.claims)]
    assert suites
    for studies in suites:
        proof.check(studies)


@pytest.mark.parametrize("proof", TOY_ONLY, ids=str)
def test_what_only_a_toy_model_is_asked(proof):
    proof.check(TOY)


@pytest.mark.parametrize("proof", PRETRAINED_ONLY, ids=str)
def test_what_only_a_pretrained_model_is_asked(proof):
    proof.check(PRETRAINED)


@pytest.mark.parametrize(
    ("studies", "own"), [(TOY, TOY_ONLY), (PRETRAINED, PRETRAINED_ONLY)], ids=["counting", "needles"]
)
def test_every_claim_has_a_proof(studies, own):
    assert unproven(studies, [*PROOFS, *own]) == []
    assert unproven(studies, [*PROOFS[1:], *own]) == [PROOFS[0].claim]
