# CIFAR-10 with a ResNet-20 and standard augmentation. A starting point; intended for a GPU.
defaults:
  - override /data: cifar10
  - override /model: resnet
data: {flip: true, crop: 4}
reg: {lambda: 1.0e-4}
train: {epochs: 100, lr: 4.0e-3, warmup: 0.05, checkpoint_seconds: 30}
