"""The torch modules of a model. Only this package imports Megatron."""
