layers: 3
heads: 3
width: 96
mlp_ratio: 2
rope_base: 1000
max_positions: 1024
qk_norm: true
init_std: 0.06
