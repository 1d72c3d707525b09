defaults:
  - tiny
  - _self_

path: google/gemma-4-26B-A4B-it
architecture:  # its shape, so that `horseshoe plan model.path=null` needs no download
  num_layers: 30
  hidden_size: 2816
  ffn_hidden_size: 2112
  num_attention_heads: 16
  num_query_groups: 8
  kv_channels: 256
  global_attention:
    kv_channels: 512
    num_query_groups: 2
    values_are_keys: true
    rotated_share: 0.25
  num_moe_experts: 128
  moe_ffn_hidden_size: 704
  moe_router_topk: 8
  moe_shared_expert_intermediate_size: 2112
  moe_normalizes_branches: true
  vocab_size: 262144
  max_sequence_length: 262144
  share_embeddings_and_output_weights: true
  embedding_multiplier: 53.0659966456864
  final_logit_softcapping: 30.0
  activation_func: gelu_tanh
  norm_position: both
  layernorm_epsilon: 1.0e-6
  qk_layernorm: true
  value_layernorm: true
  softmax_scale: 1.0
  has_layer_scalars: true
  init_method_std: 0.02
  rotary_base: 1000000.0
  rotary_base_local: 10000.0
  sliding_window: 1024
  sliding_window_layers: [1,1,1,1,1,0, 1,1,1,1,1,0, 1,1,1,1,1,0, 1,1,1,1,1,0, 1,1,1,1,1,0]
