defaults:
  - _self_
  - model: smollm2
  - peft: none
  - data: tickets
  - objective: sft
  - parallelism: single
  - optimizer: adamw
  - optimizer/clip: default
  - optimizer/lr_schedule: cosine
  - precision: auto
  - link/codec: none
  - callbacks: [console, wandb, evaluate, checkpoint, export, report]
  - worker_callbacks: []
  - override hydra/help: horseshoe
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0  # of the data order, of random initial weights, and of dropout

trainer:
  steps: null  # Set steps or epochs. With neither, the run takes one epoch.
  epochs: null
  batch_size: 8  # samples per step
  share_prefixes: true  # samples that begin alike compute those tokens once; the results are the same
  skip_train: false  # only evaluate
  resume: null  # a run folder, one checkpoint, or auto: this run's folder, if it has one
  checkpoint_dir: null  # each run gets a folder in it; null: checkpoints/ in the run folder
  cloud_checkpoint_dir: null  # the same for the cloud's layers; null: with the edge's
  timeout_s: 600  # the longest that one rank waits for another
  device: auto  # cpu, cuda, or auto: CUDA for a site that has GPUs
  share_gpus: false  # lets the ranks of a site share a GPU, to try a layout out; they then talk over sockets
  kernels: auto  # reference, fast, or auto: fast on CUDA, and on a CPU the faster of each
  threads: auto  # of each rank; auto shares the cores by the ranks' work
  peak_tflops: null  # of one rank's device, for perf/mfu; null: measured at the start

optimizer:  # These hold for every optimizer, also for one of your own.
  groups: []  # each with a pattern of names, and any of lr_ratio, weight_decay and frozen; the first match counts
  works_on: auto  # for a class outside torch.optim: shards if it updates each element by itself, or tensors

link:  # between the edge and the cloud
  site: both  # both starts the two sites here; edge or cloud starts one
  cloud_may_read: null  # text, or pseudonyms, which turns data.pseudonyms on; an edge sends nothing until it is set
  address: null  # HOST:PORT, where the cloud listens and the edge dials; the port is 7443 unless given
  certs: null  # this site's folder, from `horseshoe certs` or your own authority; needed on any address but loopback
  peer_name: null  # with your own authority: the name in the other site's certificate; the edge's default is the host
  streams: auto  # the TCP connections that the edge opens; auto takes up to 8 on a fast line, and 1 with link.site=both
  stay: false  # the cloud serves edges in turn for ever, and not only for one job or sweep
  models: []  # that a cloud offers besides its model.path: Hugging Face ids or folders
  leave_shards: false  # a finished run's checkpoints stay on a separately started cloud, and do not move to the edge
  noise: 0.0  # on what the edge sends, as a multiple of each token's root mean square
  max_frame_mb: 256  # the largest tensor that a site accepts
  delay_ms: 0  # one way; this and the next emulate a slow link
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
