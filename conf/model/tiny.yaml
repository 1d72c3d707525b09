# A random Llama with a byte-level tokenizer. It needs no download.
path: null
architecture:  # used while path is null
  num_layers: 8
  hidden_size: 64
  ffn_hidden_size: 128
  num_attention_heads: 4
  num_query_groups: 2
  kv_channels: 16
  vocab_size: 264
  max_sequence_length: 8192
  share_embeddings_and_output_weights: true
  layernorm_epsilon: 1.0e-5
  init_method_std: 0.05
  rotary_base: 10000.0
  rope_scaling: null
  hidden_dropout: 0.0
  attention_dropout: 0.0
  add_qkv_bias: false  # as in Qwen2
  qk_layernorm: false  # as in Qwen3
