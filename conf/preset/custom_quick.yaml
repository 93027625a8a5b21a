# @package _global_
# For any task that code=FILE.py registers.
defaults:
  - /model: quick
  - /optim: quick

train:
  steps: 1500
  lm_steps: 0
  loss_weights: {trace: 1, answer: 1}
  batch_size: 32
  checkpoints: 10
  evaluations: 10
  track: []
