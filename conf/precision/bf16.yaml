defaults:
  - fp32
  - _self_

dtype: bfloat16
