# @package _global_
# The quick preset with twice the steps. Its curriculum ends at the same step.
defaults:
  - counting_quick

task:
  curriculum: 0.075

train:
  steps: 14000
