# @package _global_
defaults:
  - custom_smoke
  - _self_

train:
  mixed_every: null
