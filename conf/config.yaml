# The keys, their defaults and the choices of each group are declared in dsn_cli/config.
# `dsn train --help` lists them.
defaults:
  - _self_
  - data: digits
  - model: mlp
  - activation: spline
  - experiment@_global_: null
  - override hydra/launcher: joblib

hydra:
  job:
    name: dsn
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}-${unique:}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}-${unique:}
