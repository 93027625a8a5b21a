defaults:
  - quick
  - _self_

lr: 0.007
muon_lr: 0.01
