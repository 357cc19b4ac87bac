"""A private Ray cluster on this machine, for `serve --replicas`. It listens on loopback and contacts no other host."""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from halfweight import Error, _native, cuda_available
from halfweight.server.settings import Settings

_OBJECT_STORE_BYTES = 256 << 20  # It carries only pieces of requests. Ray's default is a third of the memory.


@contextlib.contextmanager
def _private_cluster() -> Iterator[None]:
    """Runs Ray for the duration of the block. Ray reads its variables on import, so they are set first."""
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        # On every system, this makes loopback the node's address. Ray otherwise finds one by its route to 8.8.8.8.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Whoever reaches a cluster's ports can run code in it.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_worker_niceness="0",  # Replicas are not background work.
        RAY_DISABLE_DOCKER_CPU_WARNING="1",
        RAY_enable_worker_prestart="0",
        PYTHONUSERBASE=site.getuserbase(),
    )
    import ray

    home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="halfweight-") as stand_in:
        # Even with statistics off, Ray asks the clouds' metadata services where it runs, unless this file is at home.
        Path(stand_in, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = stand_in
        try:
            ray.init(
                address="local",
                resources={"TPU": 0},  # Detecting TPUs would query the metadata service too.
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                runtime_env={"env_vars": {"HOME": home}},
                logging_level=logging.WARNING,
            )
            os.environ["HOME"] = home
            yield
        finally:
            os.environ["HOME"] = home
            ray.shutdown()


def run(
    model: Path,
    options: Mapping[str, Any],
    settings: Settings,
    *,
    replicas: int,
    address: tuple[str, int],
    on_ready: Callable[[str], None],
) -> None:
    """Serves until SIGTERM or SIGINT, and drains. Each replica has a GPU, or an equal share of the cores.

    `on_ready` is told which device they run on.
    """
    if any(importlib.util.find_spec(package) is None for package in ("ray", "starlette")):
        raise Error("--replicas needs Ray Serve: pip install 'halfweight[ray]'")
    on_gpu = options["device"] == "cuda" or (options["device"] == "auto" and cuda_available())
    if options["device"] == "auto":  # The replicas are given no GPU, so they could not say why.
        for notice in _native.device_notices(_native.Device.auto):
            logging.getLogger("halfweight").warning("%s", notice)
    with _private_cluster():
        import ray
        from ray import serve

        from halfweight.server.replicas import deploy

        if on_gpu and (gpus := int(ray.cluster_resources().get("GPU", 0))) < replicas:
            raise Error(f"--replicas is {replicas}, and each needs a GPU, but there are {gpus}: ask for fewer")
        # Ray's CPU count respects a container's quota. A replica gets a thread for each of its cores, and at least one.
        cores = min(len(os.sched_getaffinity(0)), int(ray.cluster_resources().get("CPU", 0))) // replicas
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        serve.start(http_options={"host": address[0], "port": address[1]}, logging_config=quiet)
        application = deploy(str(model.resolve()), options, settings, replicas, num_cpus=cores, num_gpus=int(on_gpu))
        try:
            serve.run(application, name="halfweight")
        except RuntimeError as error:
            raise Error(f"the replicas did not start: {str(error).strip().splitlines()[-1]}") from None
        stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stop.set())
        on_ready(f"{'cuda' if on_gpu else 'cpu'} (replicas: {replicas})")
        stop.wait()
        serve.delete("halfweight")
        serve.shutdown()
