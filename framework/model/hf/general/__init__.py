"""The general path: any causal language model of `transformers` trains through its own layers, if it passes a trial."""
