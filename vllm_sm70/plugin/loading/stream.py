"""The checkpoint as a model's own `load_weights` gets it: one `weight` for every module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from vllm_sm70.formats.errors import Refusal
from vllm_sm70.formats.modules import Tensors, gather, is_cache_scale, quantised_modules
from vllm_sm70.formats.schemes import Quantisation
from vllm_sm70.formats.stored import StoredWeight, read_module
from vllm_sm70.formats.transcode import dequantise
from vllm_sm70.plugin.log import logger


class QuantisedTensor(torch.Tensor):
    """Carries a quantised module through vLLM's renaming and stacking to the layer that wants it.

    Our layers take `stored()`. To anything else, such as a router or an embedding, it is the
    dequantised matrix. A faulty module is refused only once it is used.
    """

    _contents: StoredWeight | Refusal

    @staticmethod
    def of(name: str, tensors: Tensors, quantisation: Quantisation) -> QuantisedTensor:
        contents: StoredWeight | Refusal
        try:
            contents = read_module(name, tensors, quantisation)
            shape = (contents.n, contents.k)
        except Refusal as refusal:
            contents, shape = refusal, (0, 0)
        tensor = torch.Tensor._make_wrapper_subclass(
            QuantisedTensor, shape, dtype=torch.float32, device=torch.device("cpu")
        )
        tensor._contents = contents
        return tensor

    def stored(self) -> StoredWeight:
        if isinstance(self._contents, Refusal):
            raise self._contents
        return self._contents

    @cached_property
    def _matrix(self) -> torch.Tensor:
        logger.info(
            "%s is expanded to fp16, since its layer has no quantised form.", self.stored().name
        )
        return dequantise(self.stored())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda tensor: tensor._matrix, (args, kwargs or {}))
        return op(*args, **kwargs)


class Stream:
    """Remembers the last tensor that it gave out, to say which one a failure is about."""

    def __init__(
        self,
        tensors: Iterable[tuple[str, torch.Tensor]],
        names: Iterable[str],
        quantisation: Quantisation,
        wants_cache_scales: bool,
    ) -> None:
        self._gathered = gather(tensors, quantised_modules(names))
        self._quantisation, self._wants_cache_scales = quantisation, wants_cache_scales
        self._last: tuple[str, torch.Tensor] | None = None

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, found in self._gathered:
            if isinstance(found, dict):
                self._last = f"{name}.weight", QuantisedTensor.of(name, found, self._quantisation)
            elif is_cache_scale(name) and not (
                self._wants_cache_scales and name.endswith(("k_scale", "v_scale"))
            ):
                continue
            else:
                self._last = name, found
            yield self._last
            self._last = None

    def explain(self, error: Exception) -> Exception:
        """Turns what vLLM raised about the last tensor into one line."""
        if self._last is None or isinstance(error, Refusal | torch.OutOfMemoryError):
            return error
        name, tensor = self._last
        if isinstance(tensor, QuantisedTensor):
            tensor.stored()
        return Refusal(
            f"{name} {list(tensor.shape)} does not fit the model that config.json describes "
            f"({type(error).__name__}: {str(error)[:120]}). Check the config against the files."
        )
