# MNIST with the settings of fashion_cnn, but without horizontal flips.
defaults:
  - override /data: mnist
  - override /model: cnn
data: {crop: 1}
model: {convs_per_stage: 2, hidden: [128]}
reg: {lambda: 1.0e-4}
train: {epochs: 10, lr: 4.0e-3, warmup: 0.1}
