"""The API on Ray Serve: replicas of a model behind one address. It takes the extra `halfweight[ray]`."""

import dataclasses
import importlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

import ray
from ray import serve
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from halfweight import InvalidArgument, hub
from halfweight.server.access import is_loopback
from halfweight.server.api import Api
from halfweight.server.model import ServedModel
from halfweight.server.settings import Settings

_HEALTH_SECONDS = 2.0
_MOST_SEQUENCES = 4096  # Of any engine. A replica refuses what it has no room for, so Ray need not hold any back.


class _Exchange:
    def __init__(self, request: Request, send: Send) -> None:
        self.method: str = request.method
        self.path: str = request.scope["path"].removeprefix(request.scope.get("root_path", "").rstrip("/"))
        self.headers: Mapping[str, str] = request.headers
        self._request, self._send = request, send

    async def body(self) -> AsyncIterator[bytes]:
        try:
            async for piece in self._request.stream():
                yield piece
        except ClientDisconnect:
            raise ConnectionResetError from None

    async def start(self, status: int, headers: Mapping[str, str]) -> None:
        encoded = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})


class _Answer(Response):
    """Ray runs a response as an ASGI application, and cancels it when the client leaves."""

    def __init__(self, api: Api) -> None:
        super().__init__()
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._api.handle(_Exchange(Request(scope, receive), send))
        await send({"type": "http.response.body", "body": b""})


def _listen_only_on(host: str) -> None:
    """Once a replica is built, Serve opens a gRPC port for it on all interfaces, and has no option against that."""
    replica: Any = importlib.import_module("ray.serve._private.replica")
    if add_port := getattr(replica, "add_port_to_grpc_server", None):
        narrow = f"[{host}]" if ":" in host else host
        replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", narrow))


class Replica:
    def __init__(self, model: str, options: Mapping[str, Any], settings: Settings) -> None:
        if is_loopback(node := ray.util.get_node_ip_address()):
            _listen_only_on(node)
        settings = dataclasses.replace(settings)  # Looks for a key in this machine's environment too.
        self._model = ServedModel.load(hub.model_folder(model), options, settings)
        self._api = Api(self._model, settings, {"replica": serve.get_replica_context().replica_id.unique_id})

    async def __call__(self, _request: Request) -> Response:
        return _Answer(self._api)

    async def check_health(self) -> None:
        """Ray replaces a replica whose device has failed."""
        self._model.llm.check_health()


def deploy(model: str, options: Mapping[str, Any], settings: Settings, replicas: int, **actor: Any) -> Any:
    """A Serve application. `options` are `LLM`'s, and `actor` has Ray's for each replica, such as `num_gpus`."""
    deployment = serve.deployment(
        Replica,
        name="halfweight",
        num_replicas=replicas,
        ray_actor_options=actor,
        max_ongoing_requests=2 * (_MOST_SEQUENCES + settings.max_queue),
        health_check_period_s=_HEALTH_SECONDS,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(model, options, settings)


def build_app(args: Mapping[str, Any]) -> Any:
    """For Serve's config files. `args` has `model`, `replicas`, `num_cpus`, `Settings`' fields and `LLM`'s options."""
    options = dict(args)
    if "model" not in options:
        raise InvalidArgument("the application's args have no model: give a checkpoint folder or a Hub id")
    model, replicas = options.pop("model"), int(options.pop("replicas", 1))
    chosen = {field.name: options.pop(field.name) for field in dataclasses.fields(Settings) if field.name in options}
    settings = Settings(**{"model_names": [model], "allowed_hosts": None, **chosen})
    actor = {"num_cpus": float(options.pop("num_cpus", 1)), "num_gpus": 0 if options.get("device") == "cpu" else 1}
    return deploy(model, options, settings, replicas, **actor)
