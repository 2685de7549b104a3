"""A VoltDB community server. It is AGPL, so it is downloaded when first needed and never shipped."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import voltdbclient

from voltray.core.errors import VoltrayError
from voltray.sandbox import downloads
from voltray.sandbox.server import HOST, Server, free_port

# The server's own POM is incomplete.
_ARTIFACTS = [
    "org.voltdb:voltdb:10.1.1",
    "org.apache.calcite:calcite-core:1.17.0",
    "com.google.protobuf:protobuf-java:3.4.0",
    "org.glassfish.jaxb:jaxb-runtime:2.3.1",
    "org.apache.avro:avro:1.9.0",
    "log4j:log4j:1.2.17",
    "org.slf4j:slf4j-nop:1.7.36",
    "org.aeonbits.owner:owner-java8:1.0.10",
    "net.java.dev.jna:jna:5.5.0",
    "org.apache.felix:org.apache.felix.framework:5.6.12",
    "org.xerial.snappy:snappy-java:1.1.7.3",
    "org.eclipse.jetty:jetty-servlet:9.4.15.v20190215",
    "net.sf.supercsv:super-csv:2.1.0",
    "org.apache.commons:commons-lang3:3.8.1",
    "com.google.guava:guava:26.0-jre",
]
# It links to these two types, which Maven Central lacks, and never calls them here.
_MISSING_TYPES = {
    "SchemaRegistryClient": "package io.confluent.kafka.schemaregistry.client; "
    "public interface SchemaRegistryClient {}",
    "RestClientException": "package io.confluent.kafka.schemaregistry.client.rest.exceptions; "
    "public class RestClientException extends Exception {}",
}
_OPENED_PACKAGES = ("java.lang", "java.net", "java.nio", "sun.nio.ch", "jdk.internal.ref", "jdk.internal.misc")
_LOGGING = """log4j.rootLogger=INFO,console
log4j.appender.console=org.apache.log4j.ConsoleAppender
log4j.appender.console.layout=org.apache.log4j.SimpleLayout
"""
_DEPLOYMENT = '<deployment><cluster sitesperhost="2" kfactor="0"/><httpd enabled="false"/></deployment>'


def class_path() -> str:
    def compile_missing_types(folder: Path) -> None:
        for name, text in _MISSING_TYPES.items():
            (folder / f"{name}.java").write_text(text)
        downloads.run(downloads.java_home() / "bin" / "javac", "-d", folder, *folder.glob("*.java"))

    return f"{downloads.jars('voltdb', _ARTIFACTS)}/*:{downloads.cached('voltdb-types', compile_missing_types)}"


def call(address: str, procedure: str, *texts: str) -> list[dict[str, Any]]:
    """Call a procedure with text parameters, and return the rows of its first table."""
    host, _, port = address.rpartition(":")
    try:
        connection = voltdbclient.FastSerializer(host, int(port))
    except OSError as error:
        raise VoltrayError(f"cannot reach VoltDB at {address}: {error}") from None
    try:
        types = [voltdbclient.FastSerializer.VOLTTYPE_STRING] * len(texts)
        response = voltdbclient.VoltProcedure(connection, procedure, types).call(list(texts))
    finally:
        connection.close()
    if response.status != 1:
        raise VoltrayError(f"VoltDB refused: {response.statusString}")
    return [
        {column.name: value for column, value in zip(table.columns, row, strict=True)}
        for table in response.tables[:1]
        for row in table.tuples
    ]


class VoltDBServer(Server):
    """One node. Its data lasts as long as its process.

    For a cluster, give each node the same `deployment` and `mesh`, a list of every node's internal port, and its own
    place in that list; `launch` them all before waiting for any.
    """

    name = "VoltDB"
    ready_line = "Server completed initialization"

    def __init__(
        self, port: int | None = None, deployment: str = _DEPLOYMENT, mesh: Sequence[int] = (), place: int = 0
    ) -> None:
        super().__init__(port)
        self.admin_port = free_port()
        self._deployment = deployment
        self._mesh = list(mesh) or [free_port()]
        self._place = place

    def command(self) -> Sequence[str | Path]:
        (self.folder / "log4j.properties").write_text(_LOGGING)
        (self.folder / "deployment.xml").write_text(self._deployment)
        java: list[str | Path] = [
            downloads.java_home() / "bin" / "java",
            "-Xmx2g",
            *(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in _OPENED_PACKAGES),
            f"-Dlog4j.configuration={(self.folder / 'log4j.properties').as_uri()}",
            f"-Djava.io.tmpdir={self.folder}",
            *("-cp", class_path(), "org.voltdb.VoltDB"),
        ]
        downloads.run(
            *java, "initialize", "voltdbroot", self.folder, "deployment", self.folder / "deployment.xml", "force"
        )
        settings = {
            "voltdbroot": self.folder,
            "mesh": ",".join(f"{HOST}:{port}" for port in self._mesh),
            "hostcount": len(self._mesh),
            "externalinterface": HOST,
            "internalinterface": HOST,
            "port": self.port,
            "adminport": self.admin_port,
            "internalport": self._mesh[self._place],
            "zkport": f"{HOST}:{free_port()}",
            "replicationport": free_port(),
        }
        return [*java, "probe", *(str(word) for pair in settings.items() for word in pair)]

    def sql(self, statements: str) -> list[dict[str, Any]]:
        """Run a query, or any number of DDL statements. Column names come back in capitals."""
        return call(self.address, "@AdHoc", statements)

    def pause(self) -> None:
        """Refuse writes until `resume`."""
        call(f"{HOST}:{self.admin_port}", "@Pause")

    def resume(self) -> None:
        call(f"{HOST}:{self.admin_port}", "@Resume")
