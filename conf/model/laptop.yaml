defaults:
  - quick
  - _self_

# Chosen together, by trial, so that targeted retrieval appears in more seeds.
layers: 4
lookback_heads: ${.heads}
