import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from toylab.methods.controls import class_mean_directions, control_heads, orthogonal_noise
from toylab.subject import Head

HEADS = [Head(layer, head) for layer in (1, 2) for head in range(1, 6)]


@given(
    selected=st.sets(st.sampled_from(HEADS), min_size=1, max_size=6), spared=st.sets(st.sampled_from(HEADS), max_size=1)
)
def test_controls_are_all_the_sets_with_least_overlap(selected, spared):
    layers = sorted(head.layer for head in selected)
    matched = [
        set(heads)
        for heads in itertools.combinations(HEADS, len(selected))
        if [head.layer for head in heads] == layers and not spared & set(heads)
    ]
    least = min((len(heads & selected) for heads in matched), default=0)
    expected = [sorted(heads) for heads in matched if len(heads & selected) == least and heads != selected]
    assert control_heads(list(selected), HEADS, spared, most=1_000) == expected
    sample = control_heads(list(selected), HEADS, spared, most=2)
    assert len(sample) == min(2, len(expected)) and all(control in expected for control in sample)


def test_noise_has_the_changes_norm_and_avoids_the_class_directions():
    generator = torch.Generator().manual_seed(0)
    means = torch.randn(4, 12, generator=generator)
    labels = torch.arange(4).repeat(5)
    change = torch.randn(30, 12, generator=generator)
    noise = orthogonal_noise(change, class_mean_directions(means[labels] + 7, labels), generator)
    torch.testing.assert_close(noise.norm(dim=1), change.norm(dim=1))
    assert (noise @ (means[1:] - means[0]).T).abs().max() < 1e-4
