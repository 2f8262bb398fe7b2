"""What we choose where the user gave no flag."""

from __future__ import annotations

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs


def before_model(arguments: EngineArgs) -> None:
    if arguments.mamba_ssm_cache_dtype == "auto":
        arguments.mamba_ssm_cache_dtype = "float32"


def for_model(arguments: EngineArgs, model: ModelConfig) -> None:
    pass
