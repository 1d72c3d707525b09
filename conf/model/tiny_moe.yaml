# A random mixture of experts. It exports as Qwen3-MoE.
defaults:
  - tiny
  - _self_

architecture:
  qk_layernorm: true
  num_moe_experts: 4
  moe_ffn_hidden_size: 64
  moe_router_topk: 2
  moe_layer_freq: 1  # every n-th layer has experts; or a 0 or 1 for each layer
  moe_router_load_balancing_type: aux_loss  # over a microbatch; or seq_aux_loss, over each sample; or none
  moe_aux_loss_coeff: 0.01
  moe_z_loss_coeff: null
  moe_expert_capacity_factor: 1.25  # null: no token is dropped
  moe_token_drop_policy: probs  # A full expert keeps its most probable tokens; with position, its earliest.
  moe_pad_expert_input_to_capacity: false
