"""The connectors that have no test folder of their own to run the suite in."""

import json

import pytest

from voltray import sinks, sources
from voltray.testing.conformance import SinkConformance, SinkSubject, SourceConformance, SourceSubject


class TestKafkaSource(SourceConformance):
    @pytest.fixture
    def subject(self, kafka, group):
        topic = kafka.create_topic()
        source = sources.kafka(topic, bootstrap_servers=kafka.address, group_id=group, format="json")
        return SourceSubject(source, lambda records: kafka.send(topic, records))


class TestKafkaSink(SinkConformance):
    @pytest.fixture
    def subject(self, kafka):
        topic = kafka.create_topic()
        sink = sinks.kafka(topic, bootstrap_servers=kafka.address, format="json")
        return SinkSubject(sink, lambda: [json.loads(message.value()) for message in kafka.read(topic)])


class TestMemorySink(SinkConformance):
    @pytest.fixture
    def subject(self):
        sink = sinks.memory()
        return SinkSubject(sink, lambda: sink.records)


class TestStdoutSink(SinkConformance):
    @pytest.fixture
    def subject(self, capsys):
        printed = []

        def received():
            printed.extend(map(json.loads, capsys.readouterr().out.splitlines()))
            return printed

        return SinkSubject(sinks.stdout(), received)
