# @package _global_
defaults:
  - /corpus: shakespeare
  - /model: paper
  - /optim: paper
