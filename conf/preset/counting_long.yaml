# @package _global_
defaults:
  - counting_standard
  - _self_

task:
  window: 256
