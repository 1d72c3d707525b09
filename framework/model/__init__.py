"""The model: its description (which needs no torch), its Megatron chunks, and its weights in and out."""
