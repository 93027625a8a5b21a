defaults:
  - counting_standard
  - _self_

task:
  window: 256

# Every character is a chance to err, so it takes longer to make errors rare enough.
optim:
  decay_steps: 2000
