# @package _global_
# For any task that code=FILE.py registers. It has no levels to master.
defaults:
  - custom_quick
