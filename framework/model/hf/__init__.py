"""Conversion from and to Hugging Face: model families, weights, tokenizers and the export."""
