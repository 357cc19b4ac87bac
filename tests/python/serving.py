"""Servers for tests, on free loopback ports, and a plain client for them."""

import asyncio
import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import threading
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from halfweight.server import listener
from halfweight.server.api import Api
from halfweight.server.model import ServedModel
from halfweight.server.settings import KEY_VARIABLES, READY, Settings

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
PATIENCE = 120


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def events(body):
    """The objects of a whole stream."""
    *lines, done, rest = body.decode("ascii").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(line.startswith("data: ") for line in lines)
    return [strict_json(line.removeprefix("data: ")) for line in lines]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Response(NamedTuple):
    status: int
    headers: Any
    body: bytes

    @property
    def error(self):
        error = strict_json(self.body)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error


class Server:
    def __init__(self, url, process=None):
        self.url, self.process = url.removesuffix("/v1"), process
        self.address = urlsplit(url).hostname, urlsplit(url).port

    def begin(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns its connection."""
        connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, {"Content-Type": "application/json", **(headers or {})})
        return connection

    def request(self, *arguments, **keywords):
        with contextlib.closing(self.begin(*arguments, **keywords)) as connection:
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())

    def connect(self):
        return socket.create_connection(self.address, timeout=PATIENCE)

    def post(self, path, /, **body):
        response = self.request(path, body)
        assert response.status == 200, response.body
        return strict_json(response.body)

    def stream(self, path, /, **body):
        response = self.request(path, {**body, "stream": True})
        assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream"), response.body
        return events(response.body)

    def samples(self):
        families = text_string_to_metric_families(self.request("/metrics").body.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, /, **labels):
        named = (sample for sample in self.samples() if sample.name.removeprefix("halfweight:") == name)
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def wait_until_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        wait_until(lambda: not any(map(self.metric, gauges)))


@contextlib.contextmanager
def server_process(log, *arguments, **environment):
    """`halfweight serve`, with all that it prints in the file `log`."""
    command = [sys.executable, "-m", "halfweight", "serve", "--port", "0", *map(str, arguments)]
    inherited = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=inherited | environment) as process,
    ):
        try:
            wait_until(lambda: READY in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Server(log.read_text().partition(READY)[2].split()[0], process)
        finally:
            process.terminate()


@contextlib.contextmanager
def server_thread(llm, **settings):
    """Serves an `AsyncLLM` as "tiny" in this process, and shuts it down afterwards."""
    settings = Settings(**{"model_names": ["tiny", "org/alias"], **settings})
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    with listener.bind("127.0.0.1", 0) as bound:
        listening = listener.Listener(Api(ServedModel(llm, settings), settings), bound)
        try:
            asyncio.run_coroutine_threadsafe(listening.start(), loop).result()
            yield Server(listener.url_of(bound))
        finally:
            asyncio.run_coroutine_threadsafe(listening.drain(0), loop).result(PATIENCE)
            asyncio.run_coroutine_threadsafe(listening.close(), loop).result(PATIENCE)
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
