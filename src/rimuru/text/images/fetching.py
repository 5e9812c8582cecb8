"""Fetches an image from a host that the operator has listed."""

import asyncio
import functools
from collections.abc import Sequence

import httpx

from rimuru.errors import RequestError
from rimuru.utils.units import MIB, format_size
from rimuru.utils.version import own_version

MAX_FILE_BYTES = 32 * MIB
FETCH_SECONDS = 10.0  # for the whole file, with its redirects
MAX_REDIRECTS = 5

_certificates = functools.cache(httpx.create_ssl_context)  # which are slow to load


def too_large() -> RequestError:
    return RequestError(f"its file is over the limit of {format_size(MAX_FILE_BYTES)}, so send a smaller one")


def fetch(url: str, hosts: Sequence[str]) -> bytes:
    """On a thread with no event loop. An error gives the cause alone, and nothing that the host has sent."""
    try:
        return asyncio.run(asyncio.wait_for(_follow(httpx.URL(url), hosts), FETCH_SECONDS))
    except TimeoutError:
        raise RequestError(f"fetching it took over {FETCH_SECONDS:g} s, so send it as a data URL") from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, OverflowError, ExceptionGroup) as error:
        if isinstance(error, RequestError):
            raise
        raise RequestError(f"it cannot be fetched ({type(error).__name__}), so check its URL") from None


async def _follow(url: httpx.URL, hosts: Sequence[str]) -> bytes:
    _check(url, hosts, "its URL")
    # The limit is on the bytes as they come, so they must not be compressed.
    headers = {"Accept-Encoding": "identity", "User-Agent": f"rimuru/{own_version()}"}
    async with httpx.AsyncClient(headers=headers, timeout=None, verify=_certificates()) as client:
        for _ in range(MAX_REDIRECTS + 1):
            async with client.stream("GET", url) as response:
                if response.next_request is None:
                    return await _body(response)
            _check(url := response.next_request.url, hosts, "the URL that it is redirected to")
    raise RequestError(f"its URL is redirected over {MAX_REDIRECTS} times")


async def _body(response: httpx.Response) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise RequestError(f"its host answered with status {response.status_code}")
    data = bytearray()
    async for part in response.aiter_raw():
        data += part
        if max(len(data), int(response.headers.get("content-length", 0))) > MAX_FILE_BYTES:
            raise too_large()
    return bytes(data)


def _check(url: httpx.URL, hosts: Sequence[str], what: str) -> None:
    if url.scheme not in ("http", "https"):
        raise RequestError(
            f"{what} is neither a data URL nor one of HTTP, and no local file is read, so send it as "
            "data:image/png;base64,..."
        )
    name = url.host.lower().removesuffix(".")
    listed = (host.lower().removesuffix(".") for host in hosts)
    if not any(name.endswith(host[1:]) if host.startswith("*.") else name == host for host in listed):
        raise RequestError(
            f"the host of {what}, {name[:100]!r}, is not in --allowed-media-domains, so have it listed "
            "there, or send the image as a data URL"
        )
