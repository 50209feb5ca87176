recipe: auto
data:
  name: csv
  root: null
  val_fraction: 0.1
  test_fraction: 0.2
  folds: null
  fold: 0
  seed: null
  crop: 0
  flip: false
  rules: 2
  path: houses.csv
  test_path: null
  target:
  - price
  task: auto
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
  - 5
  input_splines: true
  dropout: 0.15
activation:
  name: spline
  max_knots: 8
  init: relu
reg:
  lambda: 0.001
  mu: 0.0
  weight_norm: l2
knots:
  rounds: 16
  tolerance: 0.003
lipschitz:
  max: null
  norm: l2
  units: scaled
  margin: 0.2
  temperature: 0.15
  saturation: 0.0
  radius: null
train:
  epochs: 12
  batch_size: 16
  fill_batches: true
  lr: 0.02
  spline_lr_scale: 1.0
  optimizer: adam
  schedule: cosine
  warmup: 0.05
  weight_decay: 0.5
  limit_targets: true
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
