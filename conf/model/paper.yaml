layers: 4
heads: 8
width: 512
mlp_ratio: 4
rope_base: 10000
max_positions: 384
qk_norm: false
init_std: 0.02
