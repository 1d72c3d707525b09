# @package _global_
# Full fine-tuning of Qwen3-32B, on 1 + 16 GPUs of 80 GB. Give it data.path.
defaults:
  - override /model: qwen3_32b
  - override /parallelism: ldt_1_16
  - override /precision: bf16
  - override /link/codec: bf16

trainer:
  batch_size: 128

optimizer:
  lr: 1.0e-5
