# @package _global_
experiment: standard
