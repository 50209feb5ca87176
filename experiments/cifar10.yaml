# CIFAR-10 on a CPU, with six convolutions and one hidden layer. For a GPU, see cifar10_resnet.
defaults:
  - override /data: cifar10
  - override /model: cnn
data: {flip: true, crop: 2, val_fraction: 0.02}
model: {channels: [16, 32, 64], convs_per_stage: 2, hidden: [128]}
reg: {lambda: 1.0e-4}
train: {epochs: 10, batch_size: 64, lr: 4.0e-3, schedule: linear, warmup: 0.15}
