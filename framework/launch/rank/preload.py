"""The imports that the fork server does once for all ranks. They must not start a thread, gRPC or CUDA."""

import gc
import os
import threading

from tqdm import tqdm

from framework.launch.rank.fork_server import use_expandable_segments
from framework.model.nn.extensions import hiding_extensions

use_expandable_segments()  # Torch may read that as it is imported, or only in a rank.
# Asking whether there is a GPU then leaves CUDA uninitialized, and so usable after the fork.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
# The compiler makes progress bars, whose default lock is a semaphore that a rank would be warned of leaking.
tqdm.set_lock(threading.RLock())
# Megatron wraps small functions in `torch.compile`. Loading the compiler for that takes over a second.
own = os.environ.get("TORCHDYNAMO_DISABLE", "")
os.environ["TORCHDYNAMO_DISABLE"] = "1"

# Collecting takes a quarter of the time of these imports. Frozen, their objects are never walked, nor copied by a fork.
gc.disable()
with hiding_extensions():
    import framework.launch.cluster.rendezvous
    import framework.trainer.reward_trainer  # noqa: F401

gc.freeze()
gc.enable()
os.environ["TORCHDYNAMO_DISABLE"] = own
