"""Where a server is and how to get in, with its secrets kept out of every message."""

from __future__ import annotations

import base64
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import httpx
from pydantic import BaseModel, ValidationError

Shape = TypeVar("Shape", bound=BaseModel)


class CannotAsk(Exception):
    """No answer could be had, which says nothing of whether the model is coherent."""


class Refused(CannotAsk):
    """The server works, and does not take this request."""


class Down(CannotAsk):
    """The server is out of reach or failing, as it also is while it starts."""


class ServedModel(BaseModel):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[ServedModel]


def _parse(url: str) -> httpx.URL:
    # The message leaves the URL out, since a password may be what spoilt it.
    unusable = CannotAsk(
        "--url must look like http://HOST:PORT, with no query. "
        "Percent-encode any / ? # or @ in a password."
    )
    try:
        parsed = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx.InvalidURL:
        raise unusable from None
    stray = parsed.query or parsed.fragment or "@" in parsed.path or (parsed.port or 0) > 65535
    if parsed.scheme not in ("http", "https") or not parsed.host or stray:
        raise unusable
    return parsed


class Endpoint:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        parsed = _parse(url)
        self.api_key, self.timeout = (api_key or "").strip(), timeout
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise CannotAsk("The API key holds a character that an HTTP header cannot carry.")
        if self.api_key and parsed.userinfo:
            raise CannotAsk(
                "Give credentials in the URL or an API key (--api-key, VLLM_API_KEY), not both: "
                "a request has one Authorization header."
            )
        self.url_with_credentials = str(parsed).rstrip("/").removesuffix("/v1")
        self.url = str(parsed.copy_with(userinfo=b"")).rstrip("/").removesuffix("/v1")
        self.headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        self._secrets = [self.api_key]
        if parsed.userinfo:
            basic = base64.b64encode(f"{parsed.username}:{parsed.password}".encode()).decode()
            self.headers = {"Authorization": f"Basic {basic}"}
            self._secrets = [basic, parsed.userinfo.decode(), parsed.password or parsed.username]
        self.tls = parsed.scheme == "https" and ssl.create_default_context()

    def hide(self, text: str) -> str:
        """Servers and libraries repeat what they were sent, so their words pass through here."""
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return text

    def quote(self, text: str) -> str:
        return repr(self.hide(text)[:300])

    def check_status(self, response: httpx.Response) -> None:
        status = response.status_code
        said = f"{self.url} answered HTTP {status}: {self.quote(response.text)}."
        if status in (401, 403):
            raise CannotAsk(f"{said} Give its key in VLLM_API_KEY or --api-key.")
        if status in (400, 404, 405, 413, 422, 501):
            raise Refused(said)
        if not response.is_success:
            raise Down(said) if status >= 500 else CannotAsk(said)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException:
            raise self.too_slow() from None
        except httpx.RequestError as error:
            reason = self.hide(str(error)) or type(error).__name__
            raise Down(f"The connection to {self.url} failed: {reason}") from None

    def too_slow(self) -> Down:
        return Down(
            f"{self.url} did not finish an answer in {self.timeout:g} s. "
            "It hangs, or needs a longer --timeout."
        )

    def read(self, shape: type[Shape], text: str) -> Shape:
        try:
            return shape.model_validate_json(text)
        except ValidationError:
            raise CannotAsk(
                f"{self.url} sent {self.quote(text)}, which is not of the OpenAI API."
            ) from None

    def get(self, route: str, shape: type[Shape]) -> Shape:
        with self.reaching():
            response = httpx.get(
                self.url + route,
                headers=self.headers,
                timeout=self.timeout,
                verify=self.tls,
                trust_env=False,
            )
        self.check_status(response)
        return self.read(shape, response.text)

    def find_model(self, name: str | None, wait: float) -> ServedModel:
        """The named model or else the first, once the server is up."""
        deadline = time.monotonic() + wait
        while True:
            try:
                models = self.get("/v1/models", _Models).data
                break
            except Refused:
                models = []
                break
            except Down:
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.5)
        if not models and not name:
            raise CannotAsk(f"{self.url} lists no model. Check the URL, or name one with --model.")
        for model in models or [ServedModel(id=name or "")]:
            if not name or model.id == name:
                return model
        served = ", ".join(self.quote(model.id) for model in models)
        raise CannotAsk(f"{self.url} does not serve {name!r}. It serves {served}.")
