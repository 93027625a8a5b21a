# @package _global_
mode: thinking
