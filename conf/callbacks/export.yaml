export:
  _target_: framework.callbacks.export.Export
  dtype: float32  # or bfloat16, float16
  in_sweeps: false  # whether every job of a sweep keeps its export, and not only the best
  merged: true  # with peft: also write the whole model, with its adapters merged in
  best: false  # the best checkpoint, and not the last step
  data_text: false  # whether it holds your private texts, such as the system prompt, for `generate` on other machines
