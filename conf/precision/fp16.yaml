defaults:
  - fp32
  - _self_

dtype: float16
