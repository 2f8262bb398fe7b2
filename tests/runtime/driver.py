"""A stand-in for `cuda.bindings.driver` that holds a caller to the real one's rules."""

import ctypes
from collections import namedtuple

from cuda.bindings import driver as real

Launched = namedtuple("Launched", "device name grid block shared_bytes stream arguments")
OK, RESULT = real.CUresult.CUDA_SUCCESS, real.CUresult


class Loaded:
    """A module and its one function."""

    def __init__(self, context, image):
        self.context, self.image, self.name, self.opted_in = context, image, None, None


class Driver:
    """Each device is (major, minor, SMs), and its primary context is "context" and its index."""

    CUresult, CUstream = real.CUresult, real.CUstream
    CUdevice_attribute, CUfunction_attribute = real.CUdevice_attribute, real.CUfunction_attribute

    def __init__(self, *devices):
        self.devices, self.static_shared_bytes = devices, 0
        self.is_started = False
        self.argument_bytes = 0
        """How many of each launch's to keep."""
        self.stack, self.modules, self.launches = [], [], []

    def cuInit(self, flags):
        self.is_started = True
        return (OK,)

    def cuDeviceGet(self, index):
        if not self.is_started:
            return RESULT.CUDA_ERROR_NOT_INITIALIZED, None
        return (
            (OK, index) if index < len(self.devices) else (RESULT.CUDA_ERROR_INVALID_DEVICE, None)
        )

    def cuDeviceGetAttribute(self, key, device):
        names = ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        return OK, self.devices[device][names.index(key.name.removeprefix("CU_DEVICE_ATTRIBUTE_"))]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, ("context", device)

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.stack.pop()

    def cuModuleLoadData(self, image):
        if not self.stack:
            return RESULT.CUDA_ERROR_INVALID_CONTEXT, None
        if image.startswith(b"\x7fELF"):
            if self.devices[self.stack[-1][1]][0] != 7:
                return RESULT.CUDA_ERROR_NO_BINARY_FOR_GPU, None
        elif b".target sm_70" not in image or not image.endswith(b"\0"):
            return RESULT.CUDA_ERROR_INVALID_PTX, None
        self.modules.append(Loaded(self.stack[-1], image))
        return OK, self.modules[-1]

    def cuModuleGetFunction(self, module, name):
        module.name = name.decode()
        return (OK, module) if name in module.image else (RESULT.CUDA_ERROR_NOT_FOUND, None)

    def cuFuncGetAttribute(self, key, function):
        assert key.name == "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES"
        return OK, self.static_shared_bytes

    def cuFuncSetAttribute(self, function, key, value):
        assert key.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        if self.static_shared_bytes + value > 96 << 10:
            return (RESULT.CUDA_ERROR_INVALID_VALUE,)
        function.opted_in = value
        return (OK,)

    def cuLaunchKernel(self, function, *rest):
        grid, block, (shared_bytes, stream, parameters, _) = rest[:3], rest[3:6], rest[6:]
        if self.stack[-1:] != [function.context]:
            return (RESULT.CUDA_ERROR_INVALID_HANDLE,)
        allowed = function.opted_in or (48 << 10) - self.static_shared_bytes
        if shared_bytes > allowed or 0 in grid:
            return (RESULT.CUDA_ERROR_INVALID_VALUE,)
        arguments = ctypes.string_at(
            ctypes.c_void_p.from_address(parameters).value, self.argument_bytes
        )
        where = (function.context[1], function.name)
        self.launches.append(Launched(*where, grid, block, shared_bytes, int(stream), arguments))
        return (OK,)
