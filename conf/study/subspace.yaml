name: subspace
