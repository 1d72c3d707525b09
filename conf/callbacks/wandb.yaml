wandb:
  _target_: framework.callbacks.wandb.Wandb
  project: null  # null: WANDB_PROJECT, or else horseshoe
  entity: null
  group: null  # null: the sweep's folder name
  name: null  # null: the run's folder name, or in a sweep the overrides that differ
  tags: []
  mode: auto  # online, offline, disabled, or auto: online if logged in
  compare_sweeps: true  # whether a sweep's table and charts become a run of their own
  samples: false  # whether it gets text from your data: what the samples callback shows, and system prompts
