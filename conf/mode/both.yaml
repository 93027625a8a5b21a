# @package _global_
mode: both
