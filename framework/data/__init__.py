"""From the files that people have to packed microbatches: read, recognise, render, mask, cache and deal."""
