"""Who may use the server.

Any web page can make its visitor's browser call a loopback port, directly or through a name of its own that resolves
there. The first shows in `Origin` and the second in `Host`. A key, which no page knows, makes both checks needless.
"""

import hashlib
import hmac
import ipaddress
import re

from halfweight.server.errors import ApiError
from halfweight.server.exchange import Exchange
from halfweight.server.settings import Settings


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def _digest(key: str) -> bytes:
    """Keys are compared as digests, which all have one length, so timing does not reveal a key's length."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def cache_salt(client: int | None, asked: str) -> str:
    """The engine's salt for a request. The client comes first, so no `cache_salt` reaches another client's pages."""
    return hashlib.sha256(f"{client}:{asked}".encode()).hexdigest()


class Access:
    def __init__(self, settings: Settings) -> None:
        self._keys = [_digest(key) for key in dict.fromkeys(settings.api_key or ())]
        self._origins = {origin.lower().rstrip("/") for origin in settings.allowed_origins}
        hosts = settings.allowed_hosts
        self._hosts = None if hosts is None or "*" in hosts else {host.lower() for host in hosts}

    def check_browser(self, exchange: Exchange) -> dict[str, str]:
        """Refuses what a foreign page may have sent. Returns the CORS headers for the response."""
        origin = exchange.headers.get("origin")
        if not self._keys:
            self._check_host(exchange.headers.get("host", "localhost"))
            if origin is not None and not self._origins & {origin.lower(), "*"}:
                raise ApiError(
                    f"pages of {origin!r:.100} may not call this server: start it with --allow-origin or --api-key",
                    status=403,
                )
        if origin is None or exchange.path.startswith("/metrics"):
            return {}
        cors = {"Access-Control-Allow-Origin": "*", "Vary": "Origin"}
        if exchange.method == "OPTIONS":
            cors["Access-Control-Allow-Methods"] = "GET, POST"
            cors["Access-Control-Allow-Headers"] = "Authorization, *"
        return cors

    def identify(self, exchange: Exchange) -> int | None:
        """Refuses a request without a valid key. Returns the key's number if there are several keys."""
        if not self._keys:
            return None
        scheme, _, token = exchange.headers.get("authorization", "").partition(" ")
        # Anthropic's clients may send both headers, with a key for another server in one of them.
        for given in (token if scheme.lower() == "bearer" else "", exchange.headers.get("x-api-key", "")):
            digest = _digest(given.strip())
            if any(matches := [hmac.compare_digest(digest, key) for key in self._keys]):
                return matches.index(True) if len(matches) > 1 else None
        raise ApiError(
            "the API key is missing or wrong: send the header `Authorization: Bearer KEY` or `x-api-key: KEY`",
            status=401,
            code="invalid_api_key",
        )

    def _check_host(self, header: str) -> None:
        host = re.sub(r":\d*$", "", header).strip("[]").lower()
        # Many users write 0.0.0.0 for their own machine. It is safe, since no foreign page has that host name.
        if self._hosts is not None and host not in self._hosts and host != "0.0.0.0" and not is_loopback(host):
            raise ApiError(
                f"this server does not answer to the name {host!r:.100}: start it with --allow-host or --api-key",
                status=403,
            )
