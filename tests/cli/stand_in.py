"""Plays `vllm bench serve`: real requests, with times from a clock of its own.

A first token takes 0.5 s, and each later one STAND_IN_GAP seconds.
"""

import json
import os
import sys
from base64 import b64encode
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import unquote, urlsplit

options = dict(word.partition("=")[::2] for word in json.load(sys.stdin))
url, gap = urlsplit(options["--base-url"]), float(os.environ.get("STAND_IN_GAP", "0.1"))
headers = {}
if key := os.environ.get("OPENAI_API_KEY"):
    headers["Authorization"] = f"Bearer {key}"
if url.username:
    pair = unquote(f"{url.username}:{url.password}")
    headers["Authorization"] = f"Basic {b64encode(pair.encode()).decode()}"

lines, rows = Path(options["--dataset-path"]).read_text().splitlines(), []
for index, line in enumerate(lines):
    print(f"| {index}/{len(lines)} [", file=sys.stderr, flush=True)
    body = {**json.loads(line), "max_tokens": int(options["--custom-output-len"])}
    connection = HTTPConnection(url.hostname, url.port)
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    response = connection.getresponse()
    events = [json.loads(each[6:]) for each in response if each.startswith(b"data: ")]
    pieces = [c["text"] for event in events for c in event["choices"] if "text" in c]
    rows.append(
        {
            "input_lens": len(body["prompt"].split()),
            "output_lens": len(pieces),
            "start_times": 1000 * (index // int(options["--max-concurrency"])),
            "ttfts": 0.5,
            "itls": [gap] * (len(pieces) - 1),
            "generated_texts": "".join(pieces),
            "errors": "" if response.status == 200 else response.reason,
        }
    )
result = {name: [row[name] for row in rows] for name in rows[0]}
Path(options["--result-filename"]).write_text(json.dumps(result))
