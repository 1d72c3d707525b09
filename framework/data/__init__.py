"""The data pipeline: reads files, applies the chat template, tokenizes, caches and packs into microbatches."""
