"""Replaces the identifiers in a dataset by keyed stand-ins before it is tokenized, and maps them back."""
