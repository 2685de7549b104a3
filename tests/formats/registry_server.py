"""A real schema registry on loopback: Apicurio, which keeps its schemas in memory."""

import json
import tarfile
import urllib.request

from voltray.sandbox import downloads
from voltray.sandbox.server import HOST, Server

ARTIFACT = "io.apicurio:apicurio-registry-app:2.3.1.Final:tar.gz:all"


def fetch(folder):
    # The archive alone: it holds all that it needs, and its POM names further repositories.
    maven = downloads.program("mvn", "maven")
    downloads.run(maven, "-q", "-B", "dependency:copy", f"-Dartifact={ARTIFACT}", f"-DoutputDirectory={folder}")
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    archive.unlink()


class RegistryServer(Server):
    name = "Registry"
    ready_line = "Listening on"

    @property
    def url(self):
        return f"http://{self.address}/apis/ccompat/v6"

    def command(self):
        (jar,) = downloads.cached("apicurio-2.3.1", fetch).rglob("*-runner.jar")
        settings = [f"-Dquarkus.http.host={HOST}", f"-Dquarkus.http.port={self.port}"]
        return [downloads.java_home() / "bin/java", "-Xmx512m", "-XX:TieredStopAtLevel=1", *settings, "-jar", jar]

    def register(self, subject, schema, kind, references=()):
        """Returns the schema's id."""
        body = {"schema": schema, "schemaType": kind, "references": list(references)}
        request = urllib.request.Request(
            f"{self.url}/subjects/{subject}/versions",
            json.dumps(body).encode(),
            {"Content-Type": "application/vnd.schemaregistry.v1+json"},
        )
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["id"]
