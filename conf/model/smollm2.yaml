path: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hugging Face id or folder, of a model or of an adapter
revision: null  # a branch, tag or commit on the Hub; a resumed run keeps the commit that it began with
config_overrides: null  # keys of its config.json to replace, such as rope_scaling
family: null  # the import path of a framework.ModelFamily of your own; or transformers; null: by model_type
new_tokens: []  # added to the tokenizer unless it has them; their rows train even under LoRA
architecture: null
