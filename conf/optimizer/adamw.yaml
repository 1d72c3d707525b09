_target_: torch.optim.AdamW
lr: 1.0e-4
betas: [0.9, 0.95]
eps: 1.0e-8
weight_decay: 0.01  # never on norms and biases
fused: true
