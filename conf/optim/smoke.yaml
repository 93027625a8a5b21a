defaults:
  - quick
  - _self_

warmup_steps: 10
