defaults:
  - tiny
  - _self_

path: Qwen/Qwen3-8B
architecture:  # its shape, so that `horseshoe plan model.path=null` needs no download
  num_layers: 36
  hidden_size: 4096
  ffn_hidden_size: 12288
  num_attention_heads: 32
  num_query_groups: 8
  kv_channels: 128
  vocab_size: 151936
  max_sequence_length: 40960
  share_embeddings_and_output_weights: false
  layernorm_epsilon: 1.0e-6
  init_method_std: 0.02
  rotary_base: 1000000.0
  qk_layernorm: true
