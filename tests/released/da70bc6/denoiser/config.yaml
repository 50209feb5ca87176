recipe: auto
data:
  name: photos
  root: null
  val_fraction: 0.1
  test_fraction: 0.2
  folds: null
  fold: 0
  seed: null
  crop: 0
  flip: false
  rules: 2
  noise: 0.1
  path: photos
  test_path: null
  channels: null
  patch_size: 12
  patches: 80
model:
  name: denoiser
  blocks: 2
  filters: 8
  filter_size: 5
  averaged: null
activation:
  name: spline
  max_knots: 6
  init: abs
reg:
  lambda: 1.0e-07
  mu: 0.0
  weight_norm: l2
knots:
  rounds: 4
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
  epochs: 2
  batch_size: 8
  fill_batches: true
  lr: 0.015
  spline_lr_scale: 0.2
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
