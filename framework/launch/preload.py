"""What the fork server imports, so that no rank has to. It must not start a thread, gRPC or CUDA."""

import os

# Asking whether there is a GPU then leaves CUDA uninitialised, and so usable after the fork.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

import framework.launch.rendezvous
import framework.trainer.loop  # noqa: F401
