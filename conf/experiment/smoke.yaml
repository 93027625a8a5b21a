# @package _global_
experiment: smoke
