"""On the PYTHONPATH, this makes Triton write the PTX that a V100 would get.

TRITON_OVERRIDE_ARCH alone covers the lowering, and still writes PTX for the card at hand.
"""

import os

from triton.backends.nvidia.compiler import CUDABackend

os.environ["TRITON_OVERRIDE_ARCH"] = "sm70"
_make_ptx = CUDABackend.make_ptx
CUDABackend.make_ptx = lambda *arguments: _make_ptx(*arguments[:-1], 70)
