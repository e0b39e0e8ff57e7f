"""Compile this folder's C++ against the installed PyTorch, once for each version of both."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

TORCH = Path(torch.__file__).parent


def compiled(name):
    """The path of the shared library that a source file gives."""
    source = Path(__file__).with_name(name)
    digest = hashlib.sha256(source.read_bytes() + f"{TORCH} {torch.__version__}".encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "knaplab-tests"
    path = folder / f"{source.stem}-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        _build(source, path)
    return str(path)


def _build(source, path):
    if not (compiler := shutil.which("g++") or shutil.which("clang++")):
        pytest.skip("the stand-in GPU needs g++ or clang++")
    path.parent.mkdir(parents=True, exist_ok=True)
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    flags = ["-std=c++20", "-shared", "-fPIC", abi, f"-I{TORCH}/include"]
    linking = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # Two workers may build at once.
        built = Path(folder) / path.name
        subprocess.run([compiler, *flags, source, *linking, "-o", built], check=True)
        built.replace(path)
