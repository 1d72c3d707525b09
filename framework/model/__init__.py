"""The model: its description (which needs no torch), its Megatron chunks, and its weights in and out."""

import warnings

# Megatron laments the absence of TransformerEngine and Apex, which we do not use.
warnings.filterwarnings("ignore", module=r"megatron\.")
