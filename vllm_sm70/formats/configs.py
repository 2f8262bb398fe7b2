"""Finds a checkpoint's quantisation config and reads it, as its publisher may have written it."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from vllm_sm70.formats.errors import SUPPORTED, Refusal
from vllm_sm70.formats.schemes import Quantisation, Rule, Scheme

Config = Mapping[str, Any]

_DESCRIPTIVE = re.compile(
    "version|status|ratio|observer|calibrat|comment|descri|note|meta|producer|author|licen|_dtype$"
)


def find_config(model: Config, read_file: Callable[[str], Config | None]) -> dict[str, Any] | None:
    """The quantisation config in or beside config.json, with a `quant_method` that vLLM knows."""
    holders = (model, model.get("text_config") or {})
    keys = ("quantization_config", "compression_config")
    found = next((holder[key] for key in keys for holder in holders if holder.get(key)), None)
    found = found or read_file("quantize_config.json") or read_file("quant_config.json")
    if not found:
        return None
    config = _settled(found, "quantization_config")
    if "config_groups" not in config and "config_groups" in config.get("quantization_config", {}):
        config |= _settled(config.pop("quantization_config"), "quantization_config")
    if "quant_method" not in config:
        marks = {
            "config_groups": "compressed-tensors",
            "w_bit": "awq",
            "zero_point": "awq",
            "bits": "gptq",
        }
        config["quant_method"] = next((marks[key] for key in marks if key in config), "unnamed")
    config["quant_method"] = _word(config["quant_method"]).replace("d_tensors", "d-tensors")
    return config


def parse(config: Config) -> Quantisation:
    require_method(config["quant_method"])
    return _PARSERS[config["quant_method"]](config)


def require_method(method: str) -> None:
    if method not in _PARSERS:
        raise Refusal(f"The quantisation method is {method}. {SUPPORTED}")


def _settled(config: object, where: str) -> dict[str, Any]:
    """Keys in lower case, and a null the same as no key."""
    if not isinstance(config, Mapping):
        raise Refusal(f"{where} must be a JSON object, not {config!r}. Mend it in config.json.")
    return {key.lower(): value for key, value in config.items() if value is not None}


def _word(value: object) -> str:
    return str(value).lower()


def _names(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _known(config: object, where: str, keys: str) -> dict[str, Any]:
    settled = _settled(config, where)
    for key, value in settled.items():
        if value and key not in keys.split() and not _DESCRIPTIVE.search(key):
            raise Refusal(
                f"{where}.{key} is set, which may change what the weights mean. {SUPPORTED}"
            )
    return settled


def _compressed_scheme(group: Config, where: str, format: str) -> Scheme:
    weights = _known(
        group.get("weights", {}),
        f"{where}.weights",
        "num_bits type symmetric strategy group_size actorder block_structure",
    )
    bits, size = weights.get("num_bits", 8), weights.get("group_size")
    strategy = _word(weights.get("strategy", {None: "tensor", -1: "channel"}.get(size, "group")))
    format = _word(group.get("format", format))
    inputs = group.get("input_activations", {})
    faults = {
        f"{'NVFP4 or MXFP4' if bits == 4 else 'FP8'} weights": _word(weights.get("type", "int"))
        != "int",
        f"quantised activations (W{bits}A{inputs.get('num_bits')})": inputs,
        f"the strategy {strategy}": strategy not in ("group", "channel"),
        "groups but no group_size": strategy == "group" and size is None,
        f"the format {format}": format not in ("pack-quantized", "mixed-precision"),
    }
    if fault := next((fault for fault, found in faults.items() if found), None):
        raise Refusal(f"{where} has {fault}. {SUPPORTED}")
    return Scheme(
        bits,
        size if strategy == "group" else None,
        symmetric=weights.get("symmetric", True),
        indexed=_word(weights.get("actorder")) in ("group", "dynamic", "true"),
    )


def _compressed_tensors(raw: Config) -> Quantisation:
    config = _known(
        raw,
        "quantization_config",
        # vLLM adds the last two.
        "quant_method format config_groups ignore kv_cache_scheme sparsity_config "
        "total_num_heads total_num_kv_heads",
    )
    if (sparse := _word(config.get("sparsity_config", {}).get("format") or "dense")) != "dense":
        raise Refusal(f"The checkpoint has sparse weights ({sparse}). {SUPPORTED}")
    cache = _settled(config.get("kv_cache_scheme", {}), "kv_cache_scheme")

    def rule(scheme: Scheme | None, target: str) -> Rule:
        return Rule(scheme, target.removeprefix("re:"), is_regex=target.startswith("re:"))

    named, by_class = [], []
    for name, raw_group in config.get("config_groups", {}).items():
        where = f"config_groups.{name}"
        group = _known(raw_group, where, "targets weights input_activations format")
        targets = _names(group.get("targets", "Linear"))
        if all(target.endswith("Attention") for target in targets):
            continue  # It calibrates the KV cache, and no weight.
        scheme = _compressed_scheme(group, where, config.get("format", "pack-quantized"))
        for target in targets:
            if re.fullmatch(r"[A-Z]\w*", target):
                by_class.append(Rule(scheme, ""))
            else:
                named.append(rule(scheme, target))
    # As in the library, a name outranks a pattern, and that a class.
    named.sort(key=lambda rule: (rule.is_regex, rule.pattern))
    ignored = [rule(None, target) for target in _names(config.get("ignore", []))]
    # Scales calibrated for an integer cache would squeeze an 8-bit float one into its coarse end.
    has_scales = _word(cache.get("type")) == "float" and not cache.get("dynamic")
    return Quantisation("compressed-tensors", (*ignored, *named, *by_class), has_scales)


def _group_size(size: int) -> int | None:
    return None if size == -1 else size


def _awq(config: Config) -> Quantisation:
    version = _word(config.get("version", config.get("format", "gemm")))
    bits = config.get("bits", config.get("w_bit", 4))
    if version != "gemm" or bits != 4:
        raise Refusal(
            f"The checkpoint is {bits}-bit AWQ in the {version} layout. Use a 4-bit gemm one."
        )
    scheme = Scheme(bits, _group_size(config.get("group_size", config.get("q_group_size", 128))))
    plain = _names(config.get("modules_to_not_convert", []))
    ignored = (Rule(None, rf"(.*\.)?{re.escape(part.strip('.'))}(\.|$)") for part in plain)
    return Quantisation("awq", (*ignored, Rule(scheme, "")))


def _gptq(config: Config) -> Quantisation:
    format = _word(config.get("checkpoint_format", config.get("format", "gptq")))
    if config.get("is_marlin_format"):
        format = "marlin"
    if format not in ("gptq", "gptq_v2"):
        raise Refusal(f"The checkpoint is GPTQ in the {format} layout. Use a gptq or gptq_v2 one.")

    def scheme(overrides: object) -> Scheme:
        own = {**config, **_settled(overrides, "dynamic")}
        size = _group_size(own.get("group_size", -1))
        indexed = bool(own.get("desc_act") and size and not own.get("static_groups"))
        return Scheme(own.get("bits", 4), size, indexed=indexed, zeros_less_one=format == "gptq")

    dynamic = (
        Rule(None, key[2:]) if key.startswith("-:") else Rule(scheme(own), key.removeprefix("+:"))
        for key, own in config.get("dynamic", {}).items()
    )
    return Quantisation("gptq", (*dynamic, Rule(scheme({}), "")))


_PARSERS = {"compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq}
METHODS = tuple(_PARSERS)
