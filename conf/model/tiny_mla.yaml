# A random model with multi-latent attention.
defaults:
  - tiny
  - _self_

architecture:
  multi_latent_attention: true
  q_lora_rank: 32  # null: the queries have no latent
  kv_lora_rank: 24
  qk_head_dim: 16  # a head's channels that are not rotated
  qk_pos_emb_head_dim: 8  # and those that are
  v_head_dim: 16
