# The effect of μ on the error, the weights and the bounds.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      reg.mu: 0,logspace(1e-6,1e-2,5)
      seed: range(3)
