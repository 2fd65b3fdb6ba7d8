"""Starts real programs on loopback. `.ci/install` puts them in PLEAT_E2E_TOOLS."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parent.parent
TOOLS = Path(os.environ.get("PLEAT_E2E_TOOLS", ROOT / "target/tools"))
PLEAT = os.environ.get("PLEAT_E2E_BINARY", str(ROOT / "target/release/pleat"))
# They keep Chromium from calling home.
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def fetch(url, body=None, headers=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"} | (headers or {}))
    with urllib.request.urlopen(request, timeout=300) as response:
        return response.read().decode()


def eventually(what, holds, seconds=90):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if value := holds():
                return value
        time.sleep(0.1)
    raise AssertionError(f"never happened: {what}")


@contextlib.contextmanager
def running(command, health_url, log, variables=None):
    with open(log, "ab") as out:
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=out, env=os.environ | (variables or {}))
    try:
        eventually(f"{command[0]} answers; see {log}", lambda: fetch(health_url))
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def pleat(folder, upstream, *flags, variables=None):
    """Yields the proxy's origin."""
    folder.mkdir(exist_ok=True)
    address = f"127.0.0.1:{free_port()}"
    command = [PLEAT, "serve", "--listen", address, "--upstream", upstream, "--data-dir", folder, *flags]
    with running(command, f"http://{address}/healthz", folder / "log", variables):
        yield f"http://{address}"


def pleat_json(*arguments, text=None):
    done = subprocess.run([PLEAT, *map(str, arguments), "--json"], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def tool_loop(task, steps, model="m", tool="read"):
    """Yields the Chat requests of an agent that reads one file after another."""
    messages = [{"role": "user", "content": task}]
    for step in range(steps):
        function = {"name": tool, "arguments": json.dumps({"path": f"file_{step}.py"})}
        result = "".join(f"def handler_{step}_{line}(request): return None\n" for line in range(30))
        messages.append({"role": "assistant", "tool_calls": [{"id": str(step), "function": function}]})
        messages.append({"role": "tool", "tool_call_id": str(step), "content": result + "error: one test failed\n"})
        tools = [{"type": "function", "function": {"name": tool}}]
        yield {"model": model, "max_tokens": 20, "messages": list(messages), "tools": tools}


def converse(proxies, requests):
    """Sends the requests to the proxies in turn."""
    for number, request in enumerate(requests):
        fetch(
            f"{proxies[number % len(proxies)]}/v1/chat/completions",
            request,
            {"authorization": "Bearer dummy-client-key"},
        )
