defaults:
  - quick
  - _self_

schedule: wsd
decay_steps: 800
