"""Runs `vllm bench serve` on a list of prompts, and reads what it saw."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from vllm_sm70.cli.bench.errors import BenchError
from vllm_sm70.cli.server import LOOPBACK
from vllm_sm70.cli.smoke.endpoint import Endpoint

# Its arguments come through standard input, since the URL among them may hold a password.
_PROGRAM = (
    "import json, runpy, sys; sys.argv[1:] = json.load(sys.stdin); "
    "runpy.run_module('vllm.entrypoints.cli.main', run_name='__main__')"
)
_START_UP_SECONDS = 600


class Timings(BaseModel):
    """The part of its detailed result that we use. Each list has one entry a request."""

    input_lens: list[int]
    output_lens: list[int]
    start_times: list[float]
    ttfts: list[float]
    itls: list[list[float]]
    generated_texts: list[str]
    errors: list[str]
    spec_decode_acceptance_rate: float | None = None


class Client:
    def __init__(self, endpoint: Endpoint, model: str, scratch: Path) -> None:
        self._endpoint, self._model, self._scratch = endpoint, model, scratch
        self.tokenizer_folder = scratch / "tokenizer"

    def run(
        self, prompts: list[str], tokens: int, concurrency: int, on_done: Callable[[int], None]
    ) -> Timings:
        dataset, result, log = (self._scratch / n for n in ("prompts.jsonl", "result.json", "log"))
        dataset.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        result.unlink(missing_ok=True)
        arguments = [
            *("bench", "serve", "--backend=openai", f"--model={self._model}"),
            f"--base-url={self._endpoint.url_with_credentials}",
            f"--tokenizer={self.tokenizer_folder}",
            *("--dataset-name=custom", f"--dataset-path={dataset}", "--skip-chat-template"),
            *(f"--num-prompts={len(prompts)}", f"--max-concurrency={concurrency}"),
            *(f"--custom-output-len={tokens}", "--ignore-eos", "--temperature=0"),
            # A trial request would leave the first prompt in the prefix cache.
            *("--ready-check-timeout-sec=0", "--num-warmups=0"),
            *("--save-result", "--save-detailed", f"--result-filename={result}"),
        ]
        with (
            log.open("wb") as errors,
            subprocess.Popen(
                [sys.executable, "-c", _PROGRAM],
                env=self._environment(),
                cwd=self._scratch,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,  # It begins by printing its arguments.
                stderr=errors,
            ) as process,
        ):
            try:
                self._follow(process, json.dumps(arguments).encode(), log, on_done)
            finally:
                process.kill()
        if process.returncode or not result.exists():
            last = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise BenchError(
                f"`vllm bench serve` ended with status {process.returncode}: "
                f"{self._endpoint.quote(last)}"
            )
        return Timings.model_validate(json.loads(result.read_bytes()))

    def _environment(self) -> dict[str, str]:
        """It only sends requests: no plugin, no card, no proxy, and no key but the one given."""
        inherited = {name: value for name, value in os.environ.items() if "TQDM_" not in name}
        return {
            **inherited,
            **LOOPBACK,
            "OPENAI_API_KEY": self._endpoint.api_key,
            "VLLM_PLUGINS": "",
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "NETRC": os.devnull,
            "no_proxy": "*",
            "TQDM_MININTERVAL": "0",
            "TQDM_MINITERS": "1",
        }

    def _follow(
        self,
        process: subprocess.Popen[bytes],
        arguments: bytes | None,
        log: Path,
        on_done: Callable[[int], None],
    ) -> None:
        """Reads its progress bar until it ends. By itself it would wait six hours on a hang."""
        done, deadline = None, time.monotonic() + _START_UP_SECONDS
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(arguments, timeout=0.2)
            arguments = None
            bars = re.findall(rb"\| (\d+)/(\d+) \[", log.read_bytes())
            if bars and int(bars[-1][0]) != done:
                done, total = map(int, bars[-1])
                allowed = self._endpoint.timeout if done < total else _START_UP_SECONDS
                deadline = time.monotonic() + allowed
                on_done(done)
            if process.returncode is None and time.monotonic() > deadline:
                if done is None:
                    raise BenchError(f"`vllm bench serve` sent nothing in {_START_UP_SECONDS} s.")
                raise self._endpoint.too_slow()
