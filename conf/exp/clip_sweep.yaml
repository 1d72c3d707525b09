# @package _global_
# Three decays against fixed clipping, over five seeds: a small random model, split between an edge and a cloud, at a
# learning rate that is too high for it.
defaults:
  - override /model: tiny
  - override /data: tickets
  - override /parallelism: ldt
  - override /callbacks: [wandb, evaluate, export]

model:
  architecture:
    num_layers: 4

trainer:
  steps: 200
  batch_size: 4

optimizer:
  lr: 0.03
  betas: [0.9, 0.999]

data:
  test_path: null

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      optimizer.clip.ema_decay: 0,0.9,0.99,0.999
      seed: 0,1,2,3,4
