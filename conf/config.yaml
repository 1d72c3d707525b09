defaults:
  - _self_
  - model: smollm2
  - data: tickets
  - parallelism: single
  - optimizer: adamw
  - optimizer/clip: adaptive
  - optimizer/lr_schedule: cosine
  - precision: fp32
  - callbacks: [console, wandb, evaluate, export, report]
  - override hydra/help: horseshoe
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0  # of the data order, and of random initial weights

trainer:
  steps: null  # Set steps or epochs. With neither, the run takes one epoch.
  epochs: null
  batch_size: 8  # samples a step
  skip_train: false  # only evaluate
  timeout_s: 600  # the longest that one rank waits for another
  device: auto  # cpu, cuda, or auto: CUDA for a site whose ranks each get a GPU
  threads: auto  # of each rank; auto shares the cores by the ranks' work

link:  # between the edge and the cloud; these two emulate a slow one
  delay_ms: 0  # one way
  mbit_per_s: null  # each way

hydra:
  output_subdir: null  # A run writes its own config.yaml, and never over another run's.
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/sweep_${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${hydra.job.num}
  job:
    name: horseshoe
    chdir: false
  callbacks:
    note_sweep:
      _target_: framework.cli.sweep.NoteSweep
