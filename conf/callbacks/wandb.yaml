wandb:
  _target_: framework.callbacks.wandb.Wandb
  project: horseshoe
  entity: null
  group: null  # null: the sweep's folder name
  name: null  # null: the run's folder name, or in a sweep the overrides that differ
  tags: []
  mode: auto  # online, offline, disabled, or auto: online if logged in
  compare_sweeps: true  # whether a sweep's table and charts become a run of their own
  samples: false  # whether it gets what the samples callback shows, which is text from your data
