"""Ways to look at a pipeline from outside."""

import json
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from voltray.observability.observer import Observer
from voltray.testing import Simulation

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url, **options):
    """The status and the text of the answer."""
    try:
        with _direct.open(urllib.request.Request(url, **options), timeout=30) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.code, refusal.read().decode()


def health(url):
    status, text = get(url)
    return {"code": status, **json.loads(text)}


def metric(text, name, /, **labels):
    """The sum of the matching samples, or None if there is none."""
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = [each.value for each in samples if each.name == name and labels.items() <= each.labels.items()]
    return sum(values) if values else None


class Observed(Simulation):
    """A simulation with the page, metrics and traces of a real job."""

    def __init__(self, pipeline, observe=None, **options):
        super().__init__(pipeline, **options)
        self.observer = Observer(self._supervisor._plan, {"metrics_port": 0, **(observe or {})})
        self.observer.watch(self._supervisor)
        self.url = self.observer.url

    def look(self):
        self.status()
        self.observer.look()
        return self.observer.monitor.reading

    def watch(self, seconds, each_second=lambda: None):
        for _ in range(seconds):
            each_second()
            self.advance("1s")
            reading = self.look()
        return reading

    def scrape(self):
        self.look()
        return get(f"{self.url}/metrics")[1]

    def __exit__(self, *exception):
        self.status()
        self.observer.close()
        super().__exit__(*exception)


class _Collect(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.server.services.add(attributes(resource.resource)["service.name"])
                self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        else:
            for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics:
                self.server.metrics |= {each.name: each for scope in resource.scope_metrics for each in scope.metrics}
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def otlp_receiver():
    with ThreadingTCPServer(("127.0.0.1", 0), _Collect) as server:
        server.spans, server.metrics, server.services = [], {}, set()
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


def ancestry(spans, span):
    """The spans from the root down to this one, as far as they are connected."""
    by_id = {(each.trace_id, each.span_id): each for each in spans}
    parent = by_id.get((span.trace_id, span.parent_span_id))
    return [*ancestry(spans, parent), span] if parent else [span]
