defaults:
  - /corpus: shakespeare
  - /model: paper
  - /optim: paper

train:
  loss_weights: {count: 8, marker: 8, structure: 16}
