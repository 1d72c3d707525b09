defaults:
  - tiny
  - _self_

path: Qwen/Qwen2.5-0.5B-Instruct
architecture:  # its shape, so that `horseshoe plan model.path=null` needs no download
  num_layers: 24
  hidden_size: 896
  ffn_hidden_size: 4864
  num_attention_heads: 14
  num_query_groups: 2
  kv_channels: 64
  vocab_size: 151936
  max_sequence_length: 32768
  share_embeddings_and_output_weights: true
  layernorm_epsilon: 1.0e-6
  init_method_std: 0.02
  rotary_base: 1000000.0
  add_qkv_bias: true
