from pathlib import Path
from typing import Annotated

from typer import Option

from halfweight import AsyncLLM, InvalidArgument, hub
from halfweight.bench.synthetic_text import with_tokenizer
from halfweight.cli.display import say
from halfweight.cli.options import EngineFlags, SourceFlags
from halfweight.engine.options import BatchingOptions, Options, ReplyOptions
from halfweight.server.settings import KEY_VARIABLES, READY, Settings


def serve(
    *,
    source: SourceFlags,
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is all.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(metavar="KEY", help=f"Require this key. May be repeated. Better: set {KEY_VARIABLES[0]}."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="The model's name in the API. May be repeated.  [default: MODEL]")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="Let pages of this origin call without a key. May be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Answer to this name without a key. May be repeated.")
    ] = None,
    max_queue: Annotated[int, Option(help="The most completions that may wait.")] = Settings.max_queue,
    drain_seconds: Annotated[float, Option(help="How long requests may go on after SIGTERM.")] = Settings.drain_seconds,
    replicas: Annotated[int | None, Option(min=1, help="Run this many copies on Ray Serve, one a GPU.")] = None,
    replies: ReplyOptions,
    batching: BatchingOptions,
    engine: EngineFlags,
) -> None:
    """Serve OpenAI's completions and chat API."""
    from halfweight.server import access, listener, local_ray
    from halfweight.server.api import Api
    from halfweight.server.model import ServedModel

    options = vars(Options.of(**vars(engine), **vars(batching), **vars(replies)))
    with listener.bind(host, port) as bound:
        address, url = bound.getsockname()[:2], listener.url_of(bound)
        is_local = access.is_loopback(address[0])
        settings = Settings(
            model_names=served_model_name or [source.model or source.shape or ""],
            api_key=api_key,
            allowed_origins=allow_origin or [],
            allowed_hosts=allow_host or ([] if is_local else None),
            max_queue=max_queue,
            drain_seconds=drain_seconds,
        )
        if not is_local and not settings.api_key:
            say(f"warning: anyone who can reach {url} can use the model: set {KEY_VARIABLES[0]}")

        def announce(device: str) -> None:
            say(f"{READY}{url}/v1 as {settings.model_names[0]}, on {device}")

        weights, tokenizer = source.resolve(), engine.tokenizer
        # Resolve the tokenizer once, so that all replicas load the same. If it names the model, use the model's own.
        if tokenizer is not None:
            options["tokenizer"] = None if tokenizer == source.model else hub.tokenizer_folder(tokenizer).resolve()
        options["revision"] = None  # `weights` is that revision's folder already.
        if replicas is None:
            with with_tokenizer(weights, options) as complete:
                model = ServedModel(AsyncLLM(weights, **complete), settings)
            listener.run(Api(model, settings), bound, drain_seconds, lambda: announce(model.device))
        elif isinstance(weights, Path):
            bound.close()
            local_ray.run(weights, options, settings, replicas=replicas, address=address, on_ready=announce)
        else:
            raise InvalidArgument("--replicas does not take --shape: give a MODEL")
