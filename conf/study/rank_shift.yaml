name: rank_shift
