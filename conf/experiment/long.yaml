# @package _global_
experiment: long
