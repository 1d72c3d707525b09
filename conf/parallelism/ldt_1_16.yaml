# Layerwise disaggregated training (LDT) on one GPU at the edge and 16 in the cloud: 8 stages of two.
defaults:
  - ldt
  - _self_

pp: 9
tp: 2
sequence_parallel: true
