"""What a started server runs, as the last lines of its start log and as labels on /metrics."""

from __future__ import annotations

from collections import Counter

import torch
from prometheus_client import Gauge

from vllm_sm70.machine.budget import GIB
from vllm_sm70.machine.mode import Mode, current_mode
from vllm_sm70.plugin.compat.api import VllmConfig
from vllm_sm70.plugin.compat.log import logger
from vllm_sm70.plugin.engine.all_reduce import describe_all_reduce
from vllm_sm70.plugin.engine.startup import declared_checks, fallbacks
from vllm_sm70.plugin.engine.summary_fields import FIELDS, METRIC
from vllm_sm70.plugin.layers.shards import WeightModule

Summary = dict[str, str]


def _weights(model: torch.nn.Module) -> str:
    """Each format's bytes. A tensor that two layers share counts once."""
    prepared = {
        tensor.data_ptr(): module.format.name
        for module in model.modules()
        if isinstance(module, WeightModule)
        for tensor in module.prepared().tensors
    }
    tensors = {tensor.data_ptr(): tensor for tensor in model.parameters() if tensor.numel()}
    sizes: Counter[str] = Counter()
    for address, tensor in tensors.items():
        plain = "Fp16" if tensor.dtype == torch.float16 else "other types"
        sizes[prepared.get(address, plain)] += tensor.nbytes
    # The fp32 vectors of a few layers are not worth a mention.
    listed = ((name, size) for name, size in sizes.most_common() if size > sizes.total() / 1000)
    return ", ".join(f"{size / GIB:.3g} GiB of {name}" for name, size in listed) + " a rank"


def _kernels(model: torch.nn.Module) -> str:
    names = sorted({check.name for check in declared_checks([model])})
    whose = "the PyTorch references of " if current_mode() is Mode.CPU else ""
    found = whose + ", ".join(names) if names else "none of ours"
    needs = " and ".join(fallbacks(model))
    return f"{found}; vLLM's Triton kernels for {needs}" if needs else found


def _device(device: torch.device) -> str:
    if current_mode() is Mode.CPU:
        return "the CPU"
    name = torch.cuda.get_device_name(device)
    return f"{name}, standing in for a V100 from the PTX" if current_mode() is Mode.PTX else name


def _parallelism(config: VllmConfig) -> str:
    parallel = config.parallel_config
    sizes = {
        "tensor": parallel.tensor_parallel_size,
        "pipeline": parallel.pipeline_parallel_size,
        "data": parallel.data_parallel_size,
    }
    kinds = [f"{kind} {size}" for kind, size in sizes.items() if size > 1]
    return ", ".join(kinds + ["expert"] * parallel.enable_expert_parallel) or "one rank"


def _all_reduce(config: VllmConfig) -> str:
    if config.parallel_config.tensor_parallel_size == 1:
        return "none"
    return describe_all_reduce(config) or "Gloo"


def of_worker(config: VllmConfig, model: torch.nn.Module, device: torch.device) -> Summary:
    """What only a rank can know."""
    return {
        "device": _device(device),
        "weights": _weights(model),
        "kernels": _kernels(model),
        "all_reduce": _all_reduce(config),
    }


def _of_config(config: VllmConfig) -> Summary:
    model, cache, drafts = config.model_config, config.cache_config, config.speculative_config
    own_type = str(model.dtype).removeprefix("torch.")
    streams = config.scheduler_config.max_num_seqs
    return {
        "parallelism": _parallelism(config),
        "cache": own_type if cache.cache_dtype == "auto" else cache.cache_dtype,
        "context": f"{model.max_model_len} tokens, and at most {streams} requests at once",
        "drafts": f"{drafts.method}, up to {drafts.num_speculative_tokens}" if drafts else "none",
    }


def announce(config: VllmConfig, first_rank: Summary) -> Summary:
    summary = first_rank | _of_config(config)
    lines = (f"  {title + ':':13}{summary[name]}" for name, title in FIELDS.items())
    logger.info("vllm-sm70 is ready, with:\n%s", "\n".join(lines))
    return summary


def publish(summary: Summary) -> None:
    """`vllm-sm70 bench` and `quality` put these labels in their reports."""
    _GAUGE.labels(**summary).set(1)


_GAUGE = Gauge(METRIC, "How vllm-sm70 serves this model.", FIELDS, multiprocess_mode="mostrecent")
