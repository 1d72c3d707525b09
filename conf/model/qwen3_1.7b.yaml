defaults:
  - tiny
  - _self_

path: Qwen/Qwen3-1.7B
architecture:  # its shape, so that `horseshoe plan model.path=null` needs no download
  num_layers: 28
  hidden_size: 2048
  ffn_hidden_size: 6144
  num_attention_heads: 16
  num_query_groups: 8
  kv_channels: 128
  vocab_size: 151936
  max_sequence_length: 40960
  share_embeddings_and_output_weights: true
  layernorm_epsilon: 1.0e-6
  init_method_std: 0.02
  rotary_base: 1000000.0
  qk_layernorm: true
