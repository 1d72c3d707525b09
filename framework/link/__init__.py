"""The only connection between the edge and the cloud: safetensors frames on a gRPC stream."""
