"""The checks that run apart: `python -m ... TASK ARGUMENTS` prints JSON as its last line."""

from __future__ import annotations

import json
import sys
from typing import Any

from pydantic import ValidationError

from vllm_sm70.formats.errors import Refusal


def kernels() -> dict[str, Any]:
    import torch

    from vllm_sm70.ops.selfcheck import CHECKS, run_checks

    return {"kernels": run_checks(CHECKS, torch.zeros(1, device="cuda").device)}


def model(name: str, ranks: int, gib: float) -> dict[str, Any]:
    from vllm_sm70.plugin.model_report import report

    return report(name, ranks, gib)


def run(task: str, arguments: list[Any]) -> dict[str, Any]:
    try:
        return kernels() if task == "kernels" else model(*arguments)
    except Exception as raised:
        error = raised
    # vLLM's config classes wrap what is raised inside them.
    if isinstance(error, ValidationError):
        error = error.errors()[0].get("ctx", {}).get("error", error)
    return {
        "error": " ".join(str(error).split()) or repr(error),
        "refused": isinstance(error, Refusal),
    }


if __name__ == "__main__":
    print("\n" + json.dumps(run(sys.argv[1], json.loads(sys.argv[2]))))
