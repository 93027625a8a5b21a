# @package _global_
# For any task that code=FILE.py registers.
defaults:
  - /model: smoke
  - /optim: smoke

train:
  steps: 60
  lm_steps: 0
  loss_weights: {trace: 1, answer: 1}
  batch_size: 16
  checkpoints: 3
  evaluations: 3
  track: []
