"""A worker extension that records what its process compiles and launches."""

import json
from pathlib import Path

import torch
import triton
from torch._dynamo.utils import counters

compiled = []


def _note(*, metadata, metadata_group, **_):
    ptx = next(path for name, path in metadata_group.items() if name.endswith(".ptx"))
    kernel = {"name": metadata["name"], "shared": metadata["shared"]}
    compiled.append({**kernel, "ptx": Path(ptx).read_text()})


# vLLM imports this module before it makes the worker.
triton.knobs.compilation.listener = _note


class Recorder:
    def start_recording(self):
        self.compiled_when_ready = len(compiled)
        self.recording = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.recording.start()

    def stop_recording(self):
        torch.cuda.synchronize()
        self.recording.stop()
        events = self.recording.profiler.kineto_results.events()
        on_card = {e.name() for e in events if e.device_type() == torch.autograd.DeviceType.CUDA}
        return json.dumps(
            {
                "launched": sorted(on_card),
                "triton": compiled,
                "late": [kernel["name"] for kernel in compiled[self.compiled_when_ready :]],
                "breaks": list(counters["graph_break"]),
            }
        )
