defaults:
  - quick
  - _self_

layers: 4
heads: 4
width: 64
