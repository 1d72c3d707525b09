app_name: horseshoe train
header: ""
footer: ""
template: |
  usage: python run.py [--multirun] [GROUP=OPTION ...] [KEY=VALUE ...]

  Examples
    python run.py +exp=ldt_sft
    python run.py +exp=ldt_sft data.path=mine.jsonl trainer.steps=100
    python run.py +exp=ldt_sft hydra.run.dir=outputs/mine trainer.resume=auto
    python run.py +exp=ldt_sft peft=lora optimizer.lr=1e-3
    python run.py model=tiny parallelism=dualpipev
    python run.py --multirun +exp=ldt_sft optimizer.clip.ema_decay=0.9,0.99,0.999

  Groups and their options
  $APP_CONFIG_GROUPS
  `--cfg job` prints every key with its value, and `--config-dir DIR` adds configs of your own.
  `--hydra-help` lists Hydra's other flags.
