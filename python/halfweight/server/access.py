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
    """Digests have one length, so comparing them does not tell the key's."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class Access:
    def __init__(self, settings: Settings) -> None:
        self._key = None if settings.api_key is None else _digest(settings.api_key)
        self._origins = {origin.lower().rstrip("/") for origin in settings.allowed_origins}
        self._hosts = None if settings.allowed_hosts is None else {host.lower() for host in settings.allowed_hosts}

    def check_browser(self, exchange: Exchange) -> dict[str, str]:
        """Refuses what a foreign page may have sent. Returns the CORS headers for the response."""
        origin = exchange.headers.get("origin")
        if self._key is None:
            self._check_host(exchange.headers.get("host", "localhost"))
            if origin is not None and not self._origins & {origin.lower(), "*"}:
                raise ApiError(
                    f"pages of {origin!r:.100} may not call this server: start it with --allow-origin or --api-key",
                    status=403,
                )
        if origin is None or not exchange.path.startswith("/v1/"):
            return {}
        cors = {"Access-Control-Allow-Origin": "*", "Vary": "Origin"}
        if exchange.method == "OPTIONS":
            cors["Access-Control-Allow-Methods"] = "GET, POST"
            cors["Access-Control-Allow-Headers"] = "Authorization, *"
        return cors

    def check_key(self, exchange: Exchange) -> None:
        if self._key is None:
            return
        scheme, _, given = exchange.headers.get("authorization", "").partition(" ")
        if not hmac.compare_digest(_digest(given.strip()), self._key) or scheme.lower() != "bearer":
            raise ApiError(
                "the API key is missing or wrong: send the header `Authorization: Bearer KEY`",
                status=401,
                code="invalid_api_key",
            )

    def _check_host(self, header: str) -> None:
        host = re.sub(r":\d*$", "", header).strip("[]").lower()
        # 0.0.0.0 is what many write for this machine. As a name it cannot be a foreign page's.
        if self._hosts is not None and host not in self._hosts and host != "0.0.0.0" and not is_loopback(host):
            raise ApiError(
                f"this server does not answer to the name {host!r:.100}: start it with --allow-host or --api-key",
                status=403,
            )
