data:
  name: wine
  root: null
  val_fraction: 0.1
  test_fraction: 0.2
  seed: null
  crop: 0
  flip: false
model:
  name: mlp
  hidden:
  - 6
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
  margin: 0.2
  temperature: 0.15
train:
  epochs: 20
  batch_size: 64
  lr: 0.005
  spline_lr_scale: 1.0
  optimizer: adam
  schedule: cosine
  warmup: 0.02
  finish: 0
  log_every: 1
  checkpoint_seconds: 5.0
tracking:
  experiment: dsn
  max_neurons: 512
  plots: false
seed: 0
device: cpu
threads: 1
