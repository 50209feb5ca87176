# A grid over λ and μ, for a heat map.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      reg.lambda: logspace(1e-5,1e-2,4)
      reg.mu: 0,logspace(1e-5,1e-3,3)
      seed: range(3)
