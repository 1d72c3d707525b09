# A random model whose layers differ.
defaults:
  - tiny
  - _self_

architecture:
  heterogeneous_layers:  # Layers count from 0. A size that an entry leaves out is the model's.
    - {layers: [0, 1], num_query_groups: 4, ffn_hidden_size: 256}
    - {layers: [3], num_attention_heads: 0}  # no attention
    - {layers: [5], ffn_hidden_size: 0}  # no MLP
    - {layers: [6], num_attention_heads: 2, ffn_hidden_size: 64}
