# No autocast. The other options start from this one.
dtype: float32  # of autocast
fp8: false  # whether the layers' products round their inputs further, from bfloat16
param_dtype: float32  # of the model's weights; or the same as dtype, and the optimizer keeps them in fp32
lower_precision_safe_modules: [torch.nn.Linear]  # classes whose gradients travel between replicas in dtype
loss_scale:  # for float16 only
  initial: 65536.0
  growth_interval: 2000  # steps without an overflow, after which the scale doubles
  minimum: 1.0
