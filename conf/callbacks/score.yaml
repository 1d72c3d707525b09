score:
  _target_: framework.callbacks.score.Score
  pattern: null  # a regular expression; the groups of its last match must be the same in both answers. null: the whole
  function: null  # or the import path of your own, which takes prompt, expected and answer, and returns a number
  every: auto  # steps between two scorings, besides the last; auto: at each validation, if a callback monitors a score
  before: true  # also before the first step
  count: 100  # prompts, spread evenly over the validation data; null: all
  max_tokens: 256  # of an answer
  batch_size: 32  # the answers that one replica generates at a time
