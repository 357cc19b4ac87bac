"""The API on Ray Serve: replicas of a model behind one address. It takes the extra `halfweight[ray]`."""

import contextlib
import dataclasses
import importlib
import math
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray import serve
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from halfweight import AsyncLLM, InvalidArgument, hub
from halfweight.engine.options import Options
from halfweight.server.access import is_loopback
from halfweight.server.api import Api
from halfweight.server.model import ServedModel
from halfweight.server.process import favour_event_loop
from halfweight.server.settings import KEY_VARIABLES, Settings, require

Number = TypeVar("Number", int, float)

_HEALTH_SECONDS = 2.0
_MOST_SEQUENCES = 4096  # Any engine's largest batch. Replicas refuse excess requests, so Ray need not queue them.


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
        self._model = ServedModel(AsyncLLM(model, **options), settings)
        self._api = Api(self._model, settings, {"replica": serve.get_replica_context().replica_id.unique_id})
        favour_event_loop()

    async def __call__(self, _request: Request) -> Response:
        return _Answer(self._api)

    async def check_health(self) -> None:
        """Ray replaces a replica whose device has failed, or whose step is stuck."""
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
    """Builds the application for Ray Serve's config files and `serve run`.

    `args` has `model`, `replicas`, `num_cpus`, `allow_unauthenticated`, `Settings`' fields and `LLM`'s options.
    """
    options = dict(args)
    model = options.pop("model", None)
    require("model", model, isinstance(model, str), "a checkpoint folder or a Hub id in the application's args")
    replicas = _number("replicas", options.pop("replicas", 1), int, least=1)
    num_cpus = _number("num_cpus", options.pop("num_cpus", 1), float, least=0)
    is_open = options.pop("allow_unauthenticated", False)
    require("allow_unauthenticated", is_open, is_open in (True, False, "true", "false"), "true or false")
    chosen = {field.name: options.pop(field.name) for field in dataclasses.fields(Settings) if field.name in options}
    settings = Settings(**{"model_names": [model], "allowed_hosts": None, **chosen})
    if not settings.api_key and is_open not in (True, "true"):
        raise InvalidArgument(
            f"there is no API key, so anyone who can reach Serve's proxy could use the model: set {KEY_VARIABLES[0]} "
            "in the application's runtime_env, or put `allow_unauthenticated: true` in its args"
        )
    checked = Options.of(**options)
    for name in ("tokenizer", "revision", "tokenizer_revision"):  # YAML reads a commit of digits alone as a number.
        require(name, options.get(name), isinstance(options.get(name), str | None), "a string, in quotes")
    tokenizer = checked.tokenizer_of(model)
    options = vars(checked) | {"tokenizer": tokenizer, "revision": _commit(model, checked.revision)}
    options["tokenizer_revision"] = None if tokenizer is None else _commit(tokenizer, checked.tokenizer_revision)
    return deploy(model, options, settings, replicas, num_cpus=num_cpus, num_gpus=int(checked.device != "cpu"))


def _commit(location: hub.Location, revision: str | None) -> str | None:
    """The commit that a Hub id stands for now, or None for a path. A replica that starts later loads the same one.

    Only the small files are downloaded. A path is not looked at, since it may exist only on the replicas' machines.
    """
    name = str(location)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).exists():
        return None
    return hub.origin(hub.tokenizer_folder(location, revision)).commit


def _number(name: str, value: object, kind: type[Number], *, least: int) -> Number:
    """Accepts a number or its text, since `serve run` gives every argument as text."""
    with contextlib.suppress(ValueError):
        if least <= (number := kind(str(value))) < math.inf:
            return number
    raise InvalidArgument(
        f"{name} is {value!r:.60}: give {'an integer' if kind is int else 'a number'}, {least} or more"
    )
