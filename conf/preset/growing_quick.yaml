# @package _global_
defaults:
  - growing_standard
  - _self_

optim:
  decay_steps: 200

train:
  steps: 1500
  checkpoints: 10
  evaluations: 10
