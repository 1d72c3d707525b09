"""What the fork server imports, so that no rank has to. It must not start a thread, gRPC or CUDA."""

import os

# Both libraries read these as they load.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import framework.launch.rendezvous
import framework.trainer.loop  # noqa: F401
