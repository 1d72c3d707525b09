# Layerwise disaggregated training (LDT) on one GPU at the edge and 8 in the cloud: 4 stages of two.
defaults:
  - ldt
  - _self_

pp: 5
tp: 2
sequence_parallel: true
microbatch_tokens: 2048
