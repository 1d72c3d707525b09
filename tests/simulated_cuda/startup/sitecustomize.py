"""Python imports this as it starts, so every process gets the simulated GPU when it imports torch."""

import ctypes
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from tests import simulated_cuda


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        ctypes.CDLL(os.environ[simulated_cuda.LIBRARY])  # Torch looks for CUDA's hooks only once, as it is imported.
        super().exec_module(module)
        simulated_cuda.install()


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder())
