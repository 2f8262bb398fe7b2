"""Runs kernels on a GPU through the driver API, in torch's context and on its current stream."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from vllm_sm70.runtime import built
from vllm_sm70.runtime.arguments import Fields
from vllm_sm70.runtime.card import Card, Function, Launch
from vllm_sm70.runtime.kernel import V100_SHARED_BYTES, V100_SMS, Kernel, KernelError

_SUCCESS = driver.CUresult.CUDA_SUCCESS


def call(name: str, *arguments: Any, about: str = "") -> Any:
    """Calls the driver and returns its one result, if it has any."""
    status, *results = getattr(driver, name)(*arguments)
    if status != _SUCCESS:
        raise KernelError(f"{name}({about}) failed with {status.name}.")
    return results[0] if results else None


class CudaCard(Card):
    """A V100 runs the cubins. Any newer GPU compiles the PTX, and is planned for as a V100."""

    def __init__(self, index: int) -> None:
        self.index = index
        call("cuInit", 0)
        self._device = call("cuDeviceGet", index)
        self.capability = (
            self.attribute("COMPUTE_CAPABILITY_MAJOR"),
            self.attribute("COMPUTE_CAPABILITY_MINOR"),
        )
        if self.capability < (7, 0):
            raise KernelError(
                f"cuda:{index} has compute capability {self.capability[0]}.{self.capability[1]}, "
                "and so no tensor cores. Use a V100 or a newer GPU."
            )
        self.is_volta = self.capability == (7, 0)
        self.image_suffix = ".cubin" if self.is_volta else ".ptx"
        super().__init__(self.attribute("MULTIPROCESSOR_COUNT") if self.is_volta else V100_SMS)
        # torch uses this context too.
        self._context = call("cuDevicePrimaryCtxRetain", self._device)

    def attribute(self, name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", key, self._device))

    def image(self, kernel: Kernel) -> bytes:
        return built.read(kernel, self.image_suffix)

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    def _load(self, kernel: Kernel) -> tuple[object, int]:
        keys = driver.CUfunction_attribute
        with self.current():
            module = call("cuModuleLoadData", self.image(kernel) + b"\0", about=kernel.name)
            handle = call("cuModuleGetFunction", module, kernel.name.encode(), about=kernel.name)
            static = call("cuFuncGetAttribute", keys.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
            # Without this opt-in a block gets 48 KB.
            opt_in = keys.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", handle, opt_in, V100_SHARED_BYTES - static)
        return handle, static

    def _start(
        self, function: Function, launch: Launch, shared_bytes: int, arguments: Fields
    ) -> None:
        packed = ctypes.c_char_p(function.packer.pack(arguments))
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        shape = (*launch.grid, launch.threads, 1, 1, shared_bytes)
        # As `current` and `call` do, without the microseconds that they cost each launch.
        (status,) = driver.cuCtxPushCurrent(self._context)
        if status == _SUCCESS:
            try:
                parameters = ctypes.addressof(packed)
                (status,) = driver.cuLaunchKernel(function.handle, *shape, stream, parameters, 0)
            finally:
                driver.cuCtxPopCurrent()
        if status != _SUCCESS:
            raise KernelError(f"cuLaunchKernel({launch.kernel.name}) failed with {status.name}.")


cards: dict[torch.device, Card] = {}
"""Tests and benchmarks put cards of their own here."""


def card_for(device: torch.device) -> Card:
    if device not in cards:
        cards[device] = CudaCard(device.index)
    return cards[device]
