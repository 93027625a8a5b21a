# @package _global_
experiment: quick
