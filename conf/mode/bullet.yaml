# @package _global_
mode: bullet
