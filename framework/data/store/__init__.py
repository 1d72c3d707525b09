"""Tokenized samples on disk, their order, and their packing into microbatches."""
