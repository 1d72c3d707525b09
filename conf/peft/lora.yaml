# LoRA: the base model is frozen, and low-rank adapters on its linear layers are trained.
method: lora
rank: 16
alpha: 32  # An adapter's output is multiplied by alpha / rank.
target_modules: all-linear  # or a list, such as [q_proj,v_proj]
lr_ratio: 1.0  # LoRA+: the B matrices learn at this multiple of optimizer.lr
