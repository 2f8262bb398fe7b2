"""Finds a checkpoint's quantisation config and reads it, as its publisher may have written it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vllm_sm70.formats.errors import DOWNLOAD_AGAIN, SUPPORTED, Refusal
from vllm_sm70.formats.schemes import Quantisation, Rule, Scheme
from vllm_sm70.formats.sections import Section

Config = Mapping[str, Any]

_KEY = "quantization_config"
_METHOD_BY_KEY = {
    "config_groups": "compressed-tensors",
    "w_bit": "awq",
    "zero_point": "awq",
    "bits": "gptq",
}
_NEEDS_INDEX = {
    **dict.fromkeys(("group", "dynamic", "true"), True),
    **dict.fromkeys(("weight", "static", "false"), False),
}
_EMBEDDING = r"(.*\.)?(embed_tokens|embed_in|embeddings|word_embeddings|wte)$"


def _places(model: Config, read_file: Callable[[str], Config | None]) -> Iterator[Section]:
    top = Section("config.json", model)
    for key in (_KEY, "compression_config"):
        for holder in (top, top.section("text_config")):
            yield Section(key, holder.values.get(key) or {})
    for name in ("quantize_config.json", "quant_config.json"):
        try:
            contents = read_file(name)
        except json.JSONDecodeError as error:
            raise Refusal(f"{name} is not valid JSON ({error}). {DOWNLOAD_AGAIN}") from None
        yield Section(name, contents or {})


def find_config(model: Config, read_file: Callable[[str], Config | None]) -> dict[str, Any] | None:
    """The quantisation config in or beside config.json, with a `quant_method` that vLLM knows."""
    found = next((place for place in _places(model, read_file) if place.values), None)
    if found is None:
        return None
    config = found.values
    if "config_groups" not in config and "config_groups" in (inner := found.section(_KEY).values):
        del config[_KEY]
        config |= inner
    # It only says who wrote the file, and vLLM fails on any but ModelOpt's form of it.
    config.pop("producer", None)
    implied = next((method for key, method in _METHOD_BY_KEY.items() if key in config), "unnamed")
    method = found.word("quant_method", "").strip() or implied
    config["quant_method"] = method.replace("d_tensors", "d-tensors")
    return config


def parse(config: Config) -> Quantisation:
    require_method(config["quant_method"])
    return _PARSERS[config["quant_method"]](Section(_KEY, config))


def require_method(method: str) -> None:
    if method not in _PARSERS:
        raise Refusal(f"The quantisation method is {method}. {SUPPORTED}")


def _compressed_scheme(group: Section, format: str) -> Scheme:
    weights = group.section("weights")
    weights.only("num_bits type symmetric strategy group_size actorder block_structure")
    bits, size = weights.number("num_bits", 8), weights.number("group_size", None)
    strategy = weights.word("strategy", {None: "tensor", -1: "channel"}.get(size, "group"))
    order = str(weights.values.get("actorder", False)).lower()
    format, inputs = group.word("format", format), group.section("input_activations")
    floats = "NVFP4 or MXFP4" if bits == 4 else "FP8"
    faults = {
        "no weights": not weights.values,
        f"{floats} weights": weights.word("type", "int") != "int",
        f"quantised activations (W{bits}A{inputs.number('num_bits', 8)})": inputs.values,
        f"the strategy {strategy}": strategy not in ("group", "channel"),
        "groups but no group_size": strategy == "group" and size is None,
        f"the actorder {order}": order not in _NEEDS_INDEX,
        f"the format {format}": format not in ("pack-quantized", "mixed-precision"),
    }
    if fault := next((fault for fault, found in faults.items() if found), None):
        raise Refusal(f"{group.where} has {fault}. {SUPPORTED}")
    return Scheme(
        bits,
        size if strategy == "group" else None,
        symmetric=weights.flag("symmetric", True),
        indexed=_NEEDS_INDEX[order],
    )


def _compressed_tensors(config: Section) -> Quantisation:
    config.only(
        # vLLM adds the last two.
        "quant_method format config_groups ignore kv_cache_scheme sparsity_config "
        "total_num_heads total_num_kv_heads"
    )
    if (sparse := config.section("sparsity_config").word("format", "") or "dense") != "dense":
        raise Refusal(f"The checkpoint has sparse weights ({sparse}). {SUPPORTED}")

    def rule(scheme: Scheme | None, target: str) -> Rule:
        return Rule(scheme, target.removeprefix("re:"), is_regex=target.startswith("re:"))

    named, by_class = [], list[Rule]()
    for _, group in config.section("config_groups").sections():
        group.only("targets weights input_activations format")
        targets = group.names("targets", "Linear")
        if all(target.endswith("Attention") for target in targets):
            continue  # It calibrates the KV cache, and no weight.
        scheme = _compressed_scheme(group, config.word("format", "pack-quantized"))
        for target in targets:
            # The files tell no module's class, so an embedding is known by its name.
            if target == "Embedding":
                by_class.insert(0, Rule(scheme, _EMBEDDING))
            elif re.fullmatch(r"[A-Z]\w*", target):
                by_class.append(Rule(scheme, ""))
            else:
                named.append(rule(scheme, target))
    # As in the library, a name outranks a pattern, and that a class.
    named.sort(key=lambda rule: (rule.is_regex, rule.pattern))
    ignored = [rule(None, target) for target in config.names("ignore")]
    # Scales calibrated for an integer cache would squeeze an 8-bit float one into its coarse end.
    cache = config.section("kv_cache_scheme")
    has_scales = cache.word("type", "int") == "float" and not cache.values.get("dynamic")
    return Quantisation("compressed-tensors", (*ignored, *named, *by_class), has_scales)


def _group_size(size: int) -> int | None:
    return None if size == -1 else size


def _awq(config: Section) -> Quantisation:
    version, bits = config.word("version format", "gemm"), config.number("bits w_bit", 4)
    if version != "gemm" or bits != 4:
        raise Refusal(
            f"The checkpoint is {bits}-bit AWQ in the {version} layout. Use a 4-bit gemm one."
        )
    scheme = Scheme(bits, _group_size(config.number("group_size q_group_size", 128)))
    plain = config.names("modules_to_not_convert")
    ignored = (Rule(None, rf"(.*\.)?{re.escape(part.strip('.'))}(\.|$)") for part in plain)
    return Quantisation("awq", (*ignored, Rule(scheme, "")))


def _gptq(config: Section) -> Quantisation:
    format = config.word("checkpoint_format format", "gptq")
    if config.flag("is_marlin_format"):
        format = "marlin"
    if format not in ("gptq", "gptq_v2"):
        raise Refusal(f"The checkpoint is GPTQ in the {format} layout. Use a gptq or gptq_v2 one.")

    def scheme(overrides: Section) -> Scheme:
        own = Section(overrides.where, config.values | overrides.values)
        size = _group_size(own.number("group_size", -1))
        indexed = own.flag("desc_act") and size is not None and not own.flag("static_groups")
        bits = own.number("bits", 4)
        return Scheme(bits, size, indexed=indexed, zeros_less_one=format == "gptq")

    otherwise = Rule(scheme(config), "")
    dynamic = (
        Rule(None, key[2:]) if key.startswith("-:") else Rule(scheme(own), key.removeprefix("+:"))
        for key, own in config.section("dynamic").sections()
    )
    return Quantisation("gptq", (*dynamic, otherwise))


_PARSERS = {"compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq}
METHODS = tuple(_PARSERS)
