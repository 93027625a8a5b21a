# @package _global_
experiment: laptop
