# The model is frozen, and pairs of low-rank matrices beside its linear layers train.
method: lora
rank: 16
alpha: 32  # A pair's product is multiplied by alpha / rank.
target_modules: all-linear  # or a list, such as [q_proj,v_proj]
lr_ratio: 1.0  # LoRA+: the B matrices learn at this multiple of optimizer.lr
