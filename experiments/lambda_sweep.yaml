# The effect of λ on the error, the knots and the bounds.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      reg.lambda: logspace(1e-6,1e-1,6)
      seed: range(3)
