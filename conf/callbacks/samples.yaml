samples:
  _target_: framework.callbacks.samples.Samples
  count: 3  # prompts
  max_tokens: 48  # of an answer
