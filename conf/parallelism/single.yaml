# The whole model in one process. The other options start from this one.
_target_: framework.schedules.Single
pp: 1  # pipeline ranks
layers: auto  # or the layers of each stage, in model order
microbatches: auto  # or a count; auto takes what the schedule needs and microbatch_tokens allows
microbatch_tokens: 1024
