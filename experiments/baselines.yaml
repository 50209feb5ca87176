# Compares splines with ReLU and PReLU, each with and without regularization.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      activation: spline,relu,prelu
      reg.lambda: 0,1e-4,1e-3
      seed: range(3)
