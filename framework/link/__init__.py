"""The only connection between the edge and the cloud: safetensors frames on a gRPC stream."""

import os

# gRPC reads these as it loads. It would otherwise log every connection that it rejects.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
