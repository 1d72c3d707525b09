seed: 0
trainer:
  steps: 2
  epochs: null
  batch_size: 2
  skip_train: false
  resume: null
  checkpoint_dir: null
  cloud_checkpoint_dir: null
  timeout_s: 600
  device: cpu
  share_gpus: false
  kernels: auto
  threads: auto
  peak_tflops: null
link:
  site: both
  address: null
  certs: null
  peer_name: null
  streams: auto
  stay: false
  noise: 0.0
  max_frame_mb: 256
  delay_ms: 0
  mbit_per_s: null
  codec:
    _target_: framework.link.codecs.Plain
model:
  path: null
  revision: null
  config_overrides: null
  family: null
  new_tokens: []
  architecture:
    num_layers: 1
    hidden_size: 4
    ffn_hidden_size: 8
    num_attention_heads: 4
    num_query_groups: 2
    kv_channels: 2
    vocab_size: 264
    max_sequence_length: 8192
    share_embeddings_and_output_weights: true
    normalization: RMSNorm
    layernorm_epsilon: 1.0e-05
    qk_layernorm: false
    activation_func: silu
    gated_linear_unit: true
    add_qkv_bias: false
    add_bias_linear: false
    init_method: normal
    init_method_std: 0.05
    position_embedding_type: rope
    rotary_base: 10000.0
    rotary_percent: 1.0
    seq_len_interpolation_factor: null
    rope_scaling: null
    layer_spec: null
    hidden_dropout: null
    attention_dropout: null
peft:
  method: none
data:
  path: data.jsonl
  val_path: auto
  test_path: auto
  revision: null
  max_samples: null
  val_fraction: 0.0
  max_length: 2048
  too_long: truncate
  shuffle: true
  columns:
    prompt: null
    response: null
    system: null
    messages: null
    rejected: null
    score: null
  min_score: null
  system: null
  encoding: auto
  template: plain
  template_args: {}
  template_date: null
  parse_special_tokens: false
  unrenderable: refuse
  pseudonyms:
    kinds: all
    names: names.txt
    patterns: patterns.txt
    key_file: key
  corrupt_steps: []
  on_change: refuse
  cache_dir: null
objective:
  _target_: framework.objectives.Sft
  label_smoothing: 0.0
  z_loss: 0.0
  average: token
parallelism:
  _target_: framework.schedules.Single
  pp: 1
  layers: auto
  microbatches: auto
  microbatch_tokens: auto
  recompute: false
  tp: 1
  sequence_parallel: false
  cp: 1
  dp: 1
  ep: 1
  zero_stage: 0
  optimizer_replicas: 1
  elastic: false
  regrow_after_s: 600
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.01
  fused: true
  groups: []
  clip:
    _target_: framework.optim.clipping.Tensorwise
    relative_threshold: 2.0
    ema_decay: 0.99
    max_norm: 1.0
    norm_type: 2.0
    patience: 5
    warmup_steps: 8
    warmup_factor: 3.0
    clip_sigmas: 3.0
    extreme_sigmas: 5.0
    extreme_factor: 5.0
    sigma_floor: 0.1
  lr_schedule:
    _target_: framework.optim.lr_schedules.Cosine
    warmup_fraction: 0.05
    warmup_steps: null
    final_fraction: 0.1
precision:
  dtype: auto
  fp8: false
  param_dtype: float32
  lower_precision_safe_modules:
  - torch.nn.Linear
  loss_scale:
    initial: 65536.0
    growth_interval: 2000
    minimum: 1.0
callbacks:
  checkpoint:
    _target_: framework.callbacks.checkpoint.Checkpoint
    every: 1
    every_minutes: 30
    keep: null
    keep_best: true
    monitor: val/loss
    mode: auto
    copy_cloud: false
    in_sweeps: false
