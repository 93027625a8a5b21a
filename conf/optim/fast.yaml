defaults:
  - standard
  - _self_

lr: 0.01
muon_lr: 0.004
decay_steps: 600
