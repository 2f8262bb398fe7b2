"""What a model runner gives an attention layer for one step."""

from dataclasses import fields

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadata

from vllm_sm70.ops.requests import BatchMix


def metadata_of(call):
    names = [field.name for field in fields(TritonAttentionMetadata)]
    metadata = TritonAttentionMetadata(**dict.fromkeys(names))
    metadata.query_start_loc, metadata.seq_lens = call.starts, call.lengths
    metadata.block_table, metadata.causal = call.pages, call.causal
    metadata.mix = BatchMix.of(call.starts.diff().tolist())
    if "mm_prefix_range_tensor" in names:
        metadata.mm_prefix_range_tensor = call.images
    elif call.images is not None:
        metadata.mm_prefix_range = dict(enumerate(call.images.tolist()))
    return metadata


def in_the_releases_layout(cache):
    if "mm_prefix_range_tensor" in TritonAttentionMetadata.__dataclass_fields__:
        return cache.permute(0, 3, 2, 1, 4).flatten(3)
    return cache


def step(config, layer, call, padding=0):
    """Gives the layer the call's cache, and returns the context of a step with its requests."""
    layer.kv_cache = in_the_releases_layout(call.cache).clone()
    page, counts = call.cache.shape[2], call.starts.diff().tolist()
    fresh = [torch.arange(end - n, end) for n, end in zip(counts, call.lengths, strict=True)]
    slots = [own[at // page] * page + at % page for own, at in zip(call.pages, fresh, strict=True)]
    name, padded = layer.layer_name, torch.cat([*slots, torch.full((padding,), -1)])
    config.compilation_config.static_forward_context[name] = layer
    return set_forward_context({name: metadata_of(call)}, config, slot_mapping={name: padded})
