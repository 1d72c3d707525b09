# Local-update LoRA: the first layers' adapters learn by Oja's rule, and have no backward pass.
defaults:
  - lora
  - _self_

method: lu_lora
final_layer_index: null  # the last such layer, counting from 0; null: the first 37.5% of the layers
local_lr: 1.25e-6  # the constant learning rate of their A matrices
local_lr_ratio: 24.0  # Their B matrices learn at this multiple of local_lr.
