layers: 2
heads: 4
width: 32
mlp_ratio: 2
rope_base: 1000
max_positions: 1024
qk_norm: true
init_std: 0.06
