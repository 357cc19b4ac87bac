"""Two CPU replicas on a private Ray cluster."""

import importlib.util
import ipaddress
import os
import select
import signal
import socket
import tempfile
from pathlib import Path

import pytest

from halfweight import LLM, SamplingParams
from serving import COMPLETIONS, HI, PATIENCE, server_process, wait_until
from translated import MESSAGES, RESPONSES, named_events

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs ray[serve]")

BODY = {"prompt": "Once", "max_tokens": 8, "temperature": 0}


def family(process):
    """A process and its descendants, with their command lines."""
    parents, commands = {}, {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            parents[int(folder.name)] = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
            commands[int(folder.name)] = (folder / "cmdline").read_bytes()
        except OSError:
            continue
    members = [process]
    for member in members:
        members += [child for child, parent in parents.items() if parent == member]
    return {member: commands.get(member, b"") for member in members}


def replicas(server):
    return {process for process, command in family(server.process.pid).items() if b"ServeReplica" in command}


def local_addresses(server):
    """The local address of every TCP socket of the cluster."""
    links = {
        os.path.realpath(link)
        for process in family(server.process.pid)
        for link in Path(f"/proc/{process}").glob("fd/*")
    }
    inodes = {link.rpartition("socket:[")[2][:-1] for link in links if "socket:[" in link}
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    for row in rows:
        if row[9] in inodes:
            raw = bytes.fromhex(row[1].partition(":")[0])
            address = ipaddress.ip_address(b"".join(raw[start : start + 4][::-1] for start in range(0, len(raw), 4)))
            yield getattr(address, "ipv4_mapped", None) or address


def test_the_service_outlives_a_replica_and_stays_on_this_machine(tiny_model, tmp_path):
    (expected,) = LLM(tiny_model, device="cpu").generate("Once", SamplingParams(max_tokens=8, temperature=0))[0].outputs
    options = [tiny_model, "--device", "cpu", "--replicas", 2]
    # Any HTTP request for another host would come to the trap instead. Ray's socket paths must be short.
    with socket.create_server(("127.0.0.1", 0)) as trap, tempfile.TemporaryDirectory() as scratch:
        environment = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{trap.getsockname()[1]}")
        environment |= {"no_proxy": "127.0.0.1,localhost", "RAY_TMPDIR": scratch}
        with server_process(tmp_path / "log", *options, **environment) as server:
            assert server.post(COMPLETIONS, **BODY)["choices"][0]["text"] == expected.text
            assert server.request(COMPLETIONS, {**BODY, "suffix": "a"}).error["param"] == "suffix"
            assert server.request(COMPLETIONS, BODY, {"Host": "rebound.example"}).status == 403
            message = {"messages": HI, "max_tokens": 2, "stream": True}
            assert named_events(server.request(f"{MESSAGES}?beta=true", message).body)[-1]["type"] == "message_stop"
            assert server.post(RESPONSES, input="Hi", max_output_tokens=2)["object"] == "response"
            assert {address.is_loopback for address in local_addresses(server)} == {True}

            victim, survivor = replicas(server)
            os.kill(victim, signal.SIGKILL)
            wait_until(lambda: victim not in replicas(server))
            for _ in range(10):
                assert "".join(c["choices"][0]["text"] for c in server.stream(COMPLETIONS, **BODY)) == expected.text
            wait_until(lambda: len(replicas(server)) == 2)
            assert survivor in replicas(server)

            server.process.terminate()
            assert server.process.wait(PATIENCE) == 0
        assert select.select([trap], [], [], 0)[0] == []
