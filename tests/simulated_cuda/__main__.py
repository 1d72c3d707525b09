"""Runs Python with the given arguments on this machine's GPUs or, if it has none, on a simulated one."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import torch

from tests.simulated_cuda import GPUS, LIBRARY

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


def build():
    """Compiles device.cpp, once for each version of it and of torch."""
    source, torch_folder = HERE / "device.cpp", Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{torch_folder} {torch.__version__}".encode()).hexdigest()
    library = ROOT / "build" / f"simulated_cuda_{digest[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        paths = f"-I{torch_folder}/include", f"-L{torch_folder}/lib", f"-Wl,-rpath,{torch_folder}/lib"
        options = "-std=c++20", "-shared", "-fPIC", "-lc10", "-ltorch_cpu"
        subprocess.run(["g++", source, "-o", unfinished, *paths, *options], check=True)
        unfinished.rename(library)
    return library


if __name__ == "__main__":
    if torch.version.cuda is None:
        print("There is no GPU here, so this runs on a simulated one.", file=sys.stderr)
        os.environ.setdefault(GPUS, "1")
        os.environ[LIBRARY] = str(build())
        paths = [str(HERE / "startup"), str(ROOT), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    elif not torch.cuda.device_count():
        print("There is no GPU here, and only a CPU build of torch can simulate one.", file=sys.stderr)
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
