"""The hot operations, as functions of tensors. Each has a `reference` and a `fast` kernel with the same signature.

`kernels` lists them, `trials` runs them on random inputs, and `selection` compares the two and chooses.
"""
