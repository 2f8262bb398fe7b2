"""The report command: parts that fail, hang and pass, and what the file must not hold."""

import re
import sys

import psutil
import pytest
from markdown_it import MarkdownIt

from tests.served.conftest import demo_model  # noqa: F401
from vllm_sm70.cli.report import command, privacy, runner

FAILING_PARTS = """
import json, os, subprocess, sys, time
part, file = sys.argv[1:3]
with open(file, "a") as rows:
    print(json.dumps([part, "a | b <i> in " + os.environ["HOME"], "passed"]), file=rows)
if part == "machine":
    print("```\\n# key", os.environ["MY_API_KEY"], flush=True)
    os.abort()
if part == "timings":
    print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
    time.sleep(600)
"""


def test_it_goes_on_past_a_crash_and_a_hang_and_keeps_their_rows(run, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "COMMAND", [sys.executable, "-S", "-c", FAILING_PARTS])
    monkeypatch.setitem(command._PARTS, "timings", ("Timings", 3))
    monkeypatch.setenv("MY_API_KEY", "sesame-123")
    monkeypatch.setenv("HOME", "/srv/Ada Lovelace")
    assert run("report", "--output", tmp_path).exit_code == 1
    (text,) = (file.read_text() for file in tmp_path.iterdir())
    assert "Failed: machine, timings." in text and not re.search("sesame|Ada|Lovelace", text)
    assert "ended with status -6" in text and "did not end in 3 s" in text
    page = MarkdownIt().enable("table").render(text)
    assert page.count("<td>a | b &lt;i&gt; in ") == 3 and page.count("<h1>") == 1
    sleeper = int(re.search(r"^    (\d+)$", text, re.MULTILINE)[1])
    left = [each for each in psutil.process_iter() if each.pid == sleeper]
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(left, 3)[1])


def test_the_log_of_a_failed_part_starts_with_its_own_error():
    assert runner.run_part("no such part", 120).log.startswith("Traceback")


def test_a_folder_that_cannot_be_written_is_found_first(run, tmp_path):
    (tmp_path / "file").touch()
    result = run("report", "--output", tmp_path / "file")
    assert result.exit_code == 2 and "cannot be written" in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ('File "/srv/Ada L/env/lib/site-packages/vllm/a.py"', 'File "vllm/a.py"'),
        ("in /mnt/team/models/mine, or /home/bob", "in .../mine, or "),
        ("ada@gpu-box.example, ada_1 on gpu-box adapts", "USER@HOST, USER_1 on HOST adapts"),
        ("http://me:word@proxy.example:3128/x", "http://HOST/x"),
        (f"hf_{'a' * 30} at 192.0.2.7:29500", "SECRET at ADDRESS:29500"),
        ("GPU-01234567-89ab-cdef-0123-456789abcdef", "GPU-UUID"),
        ("http://127.0.0.1:80/v1/models, 900 GB/s, /usr/bin/gcc, 12.8.4.1", None),
    ],
)
def test_what_names_a_user_or_a_machine_is_taken_out(text, scrubbed, monkeypatch):
    monkeypatch.setenv("HOME", "/srv/Ada L")
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr(privacy.socket, "gethostname", lambda: "gpu-box.example")
    assert privacy.scrub(text) == (text if scrubbed is None else scrubbed)


@pytest.mark.gpu
def test_the_whole_report_from_the_ptx(gpu, run, demo_model, tmp_path, monkeypatch):  # noqa: F811
    """The doctor fails a machine that has no V100, and the other parts must pass on it."""
    monkeypatch.setenv("VLLM_SM70_DEVICE", "ptx")
    run("report", "--output", tmp_path, "--demo-folder", demo_model)
    (text,) = (file.read_text() for file in tmp_path.glob("*.md"))
    machine, timings, demo = text.split("\n## ")[1:]
    assert "gave right answers" in machine and "| failed |" not in timings + demo, text
    assert timings.count("times the time to") == 16 and demo.count("| passed |") == 7
