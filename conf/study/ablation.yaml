name: ablation
