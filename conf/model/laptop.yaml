defaults:
  - quick
  - _self_

# Targeted retrieval needs a middle layer that reads the target set. A first layer that starts out local does not take
# that job, and with four layers the last one seldom does.
layers: 4
lookback_heads: ${.heads}
