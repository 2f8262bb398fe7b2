"""Exits with 0 once the server in this container is ready. It needs no API key."""

import os
import sys
from http.client import HTTPConnection

server = HTTPConnection("127.0.0.1", int(os.environ["PORT"]), timeout=10)
try:
    server.request("GET", "/health")
    status = server.getresponse().status
except OSError as error:
    sys.exit(f"The server does not answer: {error}")
sys.exit(None if status == 200 else f"The server answers with status {status}.")
