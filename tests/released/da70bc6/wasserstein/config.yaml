recipe: plain
data:
  name: csv
  root: null
  val_fraction: 0.1
  test_fraction: 0.3
  folds: null
  fold: 0
  seed: null
  crop: 0
  flip: false
  rules: 2
  path: groups.csv
  test_path: null
  target:
  - group
  task: wasserstein
  exclude: []
  categorical: []
  keep: []
  missing: []
  header: null
  date_order: null
  separator: null
  decimal: null
  encoding: utf-8-sig
model:
  name: mlp
  hidden:
  - 4
  - 4
  input_splines: false
  dropout: 0.0
activation:
  name: spline
  max_knots: 8
  init: abs
reg:
  lambda: 0.0001
  mu: 0.0
  weight_norm: l2
knots:
  rounds: 16
  tolerance: 0.003
lipschitz:
  max: 1.0
  norm: l2
  units: raw
  margin: 0.2
  temperature: 0.15
  saturation: 0.0
  radius: null
train:
  epochs: 8
  batch_size: 16
  fill_batches: true
  lr: 0.01
  spline_lr_scale: 1.0
  optimizer: adam
  schedule: linear
  warmup: 0.02
  weight_decay: 0.0
  limit_targets: false
  class_weights: null
  start_from: null
  finish: 0
  log_every: 1
  checkpoint_seconds: 5.0
tracking:
  experiment: dsn
  max_neurons: 512
  plots: false
search:
  trials: null
  aims: score
seed: 0
device: cpu
threads: 1
