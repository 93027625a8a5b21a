# @package _global_
mode: nonthinking
