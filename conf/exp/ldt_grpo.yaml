# @package _global_
# SmolLM2 learns by reward to say what a support ticket is about, split between an edge and a cloud. It is never
# trained on the data's answers: its own earn more the more words they share with the issue that the data names.
defaults:
  - override /model: smollm2
  - override /data: tickets
  - override /objective: grpo
  - override /parallelism: ldt

data:
  system: Give the ticket a title of two to four words.

objective:
  reward_funcs: [framework.objectives.ticket_reward.issue_overlap]
  max_completion_length: 6

trainer:
  steps: 40

optimizer:
  lr: 2.0e-5
