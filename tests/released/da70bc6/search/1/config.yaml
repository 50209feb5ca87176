recipe: auto
data:
  name: iris
  root: null
  val_fraction: 0.1
  test_fraction: 0.2
  folds: null
  fold: 0
  seed: null
  crop: 0
  flip: false
  rules: 2
model:
  name: mlp
  hidden:
  - 3
  input_splines: false
  dropout: 0.0
activation:
  name: spline
  max_knots: 8
  init: abs
reg:
  lambda: 0.009927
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
  epochs: 2
  batch_size: 64
  fill_batches: true
  lr: 0.01
  spline_lr_scale: 1.0
  optimizer: adam
  schedule: cosine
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
  trials: 3
  aims: score
seed: 0
device: cpu
threads: 1
