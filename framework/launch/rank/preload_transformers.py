"""What the fork server also imports for a model that runs through the layers of `transformers`. It takes seconds."""

import gc

from framework.model.nn.extensions import hiding_extensions

with hiding_extensions():
    import transformers.generation.utils
    import transformers.modeling_layers
    import transformers.modeling_utils  # noqa: F401

gc.freeze()
