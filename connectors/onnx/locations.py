"""Where a model's files are: on the driver's disk, at a URL, or on the Hugging Face hub."""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
import posixpath
import re
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import platformdirs
from filelock import FileLock

from voltray.core.context import Context, log
from voltray.core.errors import ConfigError, Outage

_HUB = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?(?:/(?P<file>.*))?")
_SECONDS_OF_SILENCE = 30
_BYTES_PER_READ = 2**20
_BYTES_BETWEEN_REPORTS = 64 * 2**20
_PASSING_STATUSES = (408, 429)
_VALIDATORS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}


def complete(uri: str | Path, file_on_hub: str) -> str:
    """An absolute path, a URL, or a hub address that names a file."""
    text = str(uri).strip()
    if hub := _HUB.fullmatch(text):
        return text if hub["file"] else f"{text.rstrip('/')}/{file_on_hub}"
    parts = urlsplit(text)
    if parts.scheme in ("http", "https") and parts.hostname:
        return text
    if parts.scheme == "file":
        text = url2pathname(parts.netloc.removeprefix("localhost") + parts.path)
    elif "://" in text or not text:
        raise ValueError("give a path, an http(s) URL, or hf://owner/model[@revision][/file]")
    return str(Path(text).expanduser().absolute())


def shown(uri: str) -> str:
    """Without a URL's password and query, which may be its credentials."""
    parts = urlsplit(uri)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}" if uri.startswith("http") else uri


def beside(uri: str, name: str) -> str:
    if not uri.startswith("http"):
        return posixpath.join(posixpath.dirname(uri), name)
    parts = urlsplit(uri)
    return parts._replace(path=posixpath.join(posixpath.dirname(parts.path), name)).geturl()


class Fetcher:
    def __init__(self, context: Context, cache: Path | None, report_progress: bool) -> None:
        self._context = context
        self._cache = cache
        self._report_progress = report_progress

    def fetch(self, uri: str) -> Path:
        """A current copy on this machine. Files that are beside each other stay so.

        Raises:
            Outage: its server cannot be reached, and there is no copy.
            ConfigError: there is no such file.
        """
        if hub := _HUB.fullmatch(uri):
            return self._from_hub(uri, hub)
        if uri.startswith("http"):
            return self._from_url(uri)
        try:
            path = self._context.fetch(Path(uri))
            path.open("rb").close()
        except OSError as error:
            raise ConfigError(f"cannot read {uri}: {error.strerror}") from None
        return path

    def _from_hub(self, uri: str, hub: re.Match[str]) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(
                hf_hub_download(hub["repository"], hub["file"], revision=hub["revision"], cache_dir=self._cache)
            )
        except errors.HfHubHTTPError as error:
            raise _refusal(uri, error.response.status_code) from None
        except errors.HFValidationError as error:
            raise ConfigError(f"{uri}: {error}") from None
        except Exception as error:
            raise Outage(f"cannot fetch {uri}: {error}") from None

    def _from_url(self, url: str) -> Path:
        root = self._cache or Path(os.environ.get("VOLTRAY_CACHE") or platformdirs.user_cache_dir("voltray"), "models")
        folder = root / hashlib.sha256(beside(url, "").encode()).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        copy = folder / (posixpath.basename(urlsplit(url).path).lstrip(".") or "model.onnx")
        with FileLock(f"{copy}.lock"):
            try:
                self._download(url, copy)
            except Outage as outage:
                if not copy.exists():
                    raise
                log.warning("%s; using the copy that was fetched earlier", outage)
        return copy

    def _download(self, url: str, copy: Path) -> None:
        import requests

        validators, partial = Path(f"{copy}.validators"), Path(f"{copy}.partial")
        conditions = json.loads(validators.read_text()) if copy.exists() and validators.exists() else {}
        try:
            with requests.get(url, headers=conditions, stream=True, timeout=_SECONDS_OF_SILENCE) as response:
                if response.status_code == 304:
                    return
                if not response.ok:
                    raise _refusal(url, response.status_code)
                with partial.open("wb") as file:
                    for block in response.iter_content(_BYTES_PER_READ):
                        file.write(block)
                        if self._report_progress and file.tell() % _BYTES_BETWEEN_REPORTS < len(block):
                            log.info("%s: %d MiB so far", shown(url), file.tell() // 2**20)
        except requests.RequestException as error:
            raise Outage(f"cannot fetch {shown(url)}: {type(error).__name__}") from None
        # An unchanged model keeps its date, and so is not loaded again.
        if copy.exists() and filecmp.cmp(partial, copy, shallow=False):
            partial.unlink()
        else:
            partial.replace(copy)
        headers = response.headers
        partial.write_text(json.dumps({ask: headers[name] for name, ask in _VALIDATORS.items() if name in headers}))
        partial.replace(validators)


def _refusal(uri: str, status: int) -> Exception:
    kind = Outage if status >= 500 or status in _PASSING_STATUSES else ConfigError
    return kind(f"cannot fetch {shown(uri)}: the server answered {status}")
