"""On the PYTHONPATH, this makes Triton write the PTX that a V100 would get.

TRITON_OVERRIDE_ARCH alone covers the lowering, and still writes PTX for the card at hand.
"""

import os

from triton import knobs
from triton.backends.nvidia.compiler import CUDABackend

os.environ["TRITON_OVERRIDE_ARCH"] = "sm70"
# A torch for CUDA 13 would put its own ptxas here, whose PTX version is too new for sm_70.
os.environ["TRITON_PTXAS_PATH"] = knobs.nvidia.ptxas.path
_make_ptx = CUDABackend.make_ptx
CUDABackend.make_ptx = lambda *arguments: _make_ptx(*arguments[:-1], 70)
