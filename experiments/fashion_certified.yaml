# A 1-Lipschitz classifier for Fashion-MNIST. Follow it with `dsn certify RUN --norm l2`.
defaults:
  - override /data: fashion_mnist
recipe: plain
data: {val_fraction: 0.02}  # the hyperparameters were tuned with val_fraction 0.1
model: {hidden: [256, 128]}
activation: {init: abs}
reg: {lambda: 1.0e-6}
lipschitz: {max: 1, norm: l2, margin: 0.6, temperature: 0.2, radius: 0.5}
train: {epochs: 10, batch_size: 256, lr: 8.0e-3, spline_lr_scale: 4, schedule: linear, warmup: 0.1}
