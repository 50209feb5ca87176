# A nonexpansive denoiser for Gaussian noise. Add data.path=DIRECTORY data.noise=0.0588.
defaults:
  - override /data: photos
  - override /model: denoiser
activation: {max_knots: 6}
reg: {lambda: 1.0e-7}
knots: {rounds: 4}
train: {epochs: 4, batch_size: 8, lr: 0.015, spline_lr_scale: 0.2, schedule: linear}
