"""The model: its description (`spec`), Hugging Face conversion (`hf`), modules (`nn`) and operations (`ops`)."""

import warnings

# Megatron warns that TransformerEngine and Apex are missing. Horseshoe uses neither.
warnings.filterwarnings("ignore", module=r"megatron\.")
