"""Spans, as the official protocol package decodes them."""

import contextlib
import gzip
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from provider import Provider
from support import PLEAT, converse, eventually, fetch, free_port, pleat_json, running, tool_loop

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = gzip.decompress(self.rfile.read(int(self.headers["content-length"])))
        self.server.exports.append((self.path, self.headers["x-team"], body))
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()


@contextlib.contextmanager
def traced(folder, upstream, port, **variables):
    """Yields the proxy's origin, and at the end stops it in good order."""
    address = f"127.0.0.1:{free_port()}"
    command = [PLEAT, "serve", "--listen", address, "--upstream", upstream, "--data-dir", folder]
    variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{port}"
    with running(command, f"http://{address}/healthz", folder / "log", variables) as process:
        yield f"http://{address}"
        process.terminate()
        assert process.wait(60) == 0


def attributes(holder):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in holder.attributes}


def test_each_round_trip_is_a_span_under_the_caller_s(tmp_path):
    receiver = ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
    receiver.exports = []
    threading.Thread(target=receiver.serve_forever, daemon=True).start()
    variables = {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=blue", "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
    with Provider(4000) as provider, traced(tmp_path, provider.url, receiver.server_port, **variables) as proxy:
        for request in tool_loop("A secret task.", 20):
            fetch(f"{proxy}/v1/chat/completions", request, {"traceparent": f"00-{TRACE}-{PARENT}-01"})
    receiver.shutdown()

    spans = []
    for path, team, body in receiver.exports:
        assert (path, team) == ("/v1/traces", "blue")
        assert b"secret" not in body and b"handler_" not in body
        (batch,) = ExportTraceServiceRequest.FromString(body).resource_spans
        assert attributes(batch.resource)["service.name"] == "pleat"
        spans += batch.scope_spans[0].spans
    assert {(span.name, span.trace_id.hex(), span.parent_span_id.hex()) for span in spans} == {
        ("chat m", TRACE, PARENT)
    }
    rows, total = list(map(attributes, spans)), pleat_json("report", "--data-dir", tmp_path)["total"]
    assert len(rows) == total["round_trips"] == 20
    assert sum("pleat.cut.reason" in row for row in rows) == total["cuts"] > 0
    assert sum(row["pleat.cost_usd"] for row in rows) == pytest.approx(total["cost_usd"])
    assert sum(row["gen_ai.usage.output_tokens"] for row in rows) == total["output_tokens"]
    for row in rows:
        sections = [tokens for key, tokens in row.items() if key.startswith("pleat.section.")]
        assert sum(sections) == row["gen_ai.usage.input_tokens"]


def test_a_collector_that_never_answers_holds_up_nothing(tmp_path):
    # An export would wait far longer than the test does.
    variables = {"OTEL_BSP_SCHEDULE_DELAY": "1", "OTEL_BSP_MAX_QUEUE_SIZE": "2", "OTEL_EXPORTER_OTLP_TIMEOUT": "999000"}
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        Provider(4000) as provider,
        traced(tmp_path, provider.url, silent.getsockname()[1], **variables) as proxy,
    ):
        converse([proxy], tool_loop("A task.", 20))
        silent.settimeout(60)
        held, _ = silent.accept()
    held.close()
    assert pleat_json("report", "--data-dir", tmp_path)["total"]["round_trips"] == 20


def test_a_dead_collector_is_logged_once(tmp_path):
    with Provider(4000) as provider, traced(tmp_path, provider.url, free_port(), OTEL_BSP_SCHEDULE_DELAY="1") as proxy:
        converse([proxy], tool_loop("A task.", 5))
        eventually("the warning", lambda: "spans are being dropped" in (tmp_path / "log").read_text())
        converse([proxy], tool_loop("Another task.", 5))
    assert (tmp_path / "log").read_text().count("spans are being dropped") == 1
