from datetime import timedelta

import pytest

from voltray import ConfigError, Pipeline, resources, sinks, sources
from voltray.configuration import Configuration
from voltray.core.security import reveal

KAFKA = """
    source:
      kafka:
        bootstrapServers: ["one:9092"]
        topicNames: [greetings]
        groupId: from-file
        startingOffset: "LATEST"
        properties: {fetch.min.bytes: 5, client.rack: a}
    sink:
      kafka:
        topicName: out
    """


def plan_of(config, source=None, sink=None):
    pipeline = Pipeline("test", config)
    pipeline.consume_from_source(source or sources.kafka()).terminate_with_sink(sink or sinks.kafka(), name="out")
    return pipeline.plan()


def problems_of(config, source=None, sink=None):
    with pytest.raises(ConfigError) as raised:
        plan_of(config, source, sink)
    return list(raised.value.args)


def test_a_dotted_path_finds_blocks_items_and_keys_with_dots(write):
    config = Configuration(write("c.yaml", KAFKA))
    assert config.get("source.kafka.groupId") == "from-file"
    assert config.get("source.kafka.topicNames.0") == "greetings"
    assert config.get("source.kafka.properties.fetch.min.bytes") == 5
    assert config.get("source.kafka.bootstrapServers", "localhost:9092") == "one:9092"
    assert config.get("source.mqtt.address", "absent") == "absent"
    with pytest.raises(ConfigError, match=r'did you mean "source\.kafka\.groupId"'):
        config["source.kafka.groupid"]


def test_the_type_of_a_fallback_is_enforced(write):
    config = Configuration(write("c.yaml", 'tps: "10"\nversion: 1.10\nflag: yes\nrate: 2.5\non: true\nnames: a, b\n'))
    assert config.get("tps", 5) == 10
    assert config.get("version", "") == "1.10"
    assert config.get("flag", False) is True
    assert config.get("names", ["c"]) == ["a", "b"]
    with pytest.raises(ConfigError, match=r'c\.yaml:4: "rate" must be of type int'):
        config.get("rate", 1)
    with pytest.raises(ConfigError, match=r'c\.yaml:5: "on" must be of type int'):
        config.get("on", 1)


def test_code_wins_and_the_file_gives_the_rest(write):
    source = sources.kafka(group_id="from-code", properties={"client.rack": "b"})
    plan = plan_of(write("c.yaml", KAFKA), source, sinks.kafka("from-code"))
    assert (plan.source.group_id, plan.source.starting_offset) == ("from-code", "latest")
    assert plan.source.properties == {"fetch.min.bytes": 5, "client.rack": "b"}
    assert (plan.sinks["out"].topic_name, plan.sinks["out"].bootstrap_servers) == ("from-code", ["one:9092"])


def test_every_problem_is_given_with_its_line_and_the_nearest_name(write):
    file = write(
        "c.yaml",
        """
        source:
          kafka:
            bootstrapServers: one:9092
            topicNames: in
            groupID: g
            startingOffset: first
            ssl:
              trustStorFile: ca.pem
        sink:
          kafka:
            topicName: out
            topic_name: again
          kafak: {}
        """,
    )
    assert sorted(problems_of(file)) == [
        'c.yaml:12: sink "kafka", option "topicName": it is given twice, in two spellings; it is also at c.yaml:11',
        'c.yaml:13: there is no sink "kafak"; did you mean "kafka"?',
        'c.yaml:5: source "kafka" has no option "groupID"; did you mean "groupId"?',
        """c.yaml:6: source "kafka", option "startingOffset": input should be 'earliest', 'latest' or 'none'""",
        'c.yaml:8: source "kafka" has no option "ssl.trustStorFile"; did you mean "trustStoreFile"?',
    ]


def test_a_typo_in_code_is_given_with_the_line_of_the_call():
    (problem,) = problems_of(None, sources.collection([1]), sinks.stdout(fromat="json"))
    assert problem.startswith(f"{__file__}:")
    assert problem.endswith('sink "stdout" has no option "fromat"; did you mean "format"?')


def test_a_misspelled_section_is_not_taken_for_an_applications_own(write):
    problems = problems_of(write("c.yaml", KAFKA.replace("sink:", "sinks:")), sink=sinks.kafka("out"))
    assert problems == ['c.yaml:8: nothing reads "sinks"; did you mean "sink"?']


def test_properties_win_over_files_at_any_depth(write):
    properties = {"source.kafka.groupId": "007", "source.kafka.properties.linger.ms": "3", "tps": "9", "a.b": "true"}
    config = Configuration(write("c.yaml", KAFKA), properties=properties)
    source = plan_of(config).source
    assert (source.group_id, source.properties["linger.ms"], source.topic_names) == ("007", 3, ["greetings"])
    assert (config.get("tps"), config.get("a")) == (9, {"b": True})


def test_the_secure_file_completes_a_resource_of_the_same_name(write):
    plain = write(
        "c.yaml",
        """
        resources:
          - name: primary
            voltdb-client:
              servers: [one, {host: two, port: 7, hasBracketlessColons: false}]
              client:
                requestTimeout: PT0.25S
                maxOutstandingTransactions: "12"
                retry: {retries: 5, backoffDelay: 2s}
        """,
    )
    secure = write(
        "s.yaml",
        """
        resources:
          - name: primary
            voltdb-client:
              client:
                auth: {username: administrator, password: 123456.10}
        """,
    )
    config = Configuration(plain, secure=secure, properties={"resources.primary.voltdb-client.connectTimeout": "1m"})
    plan = plan_of(config, sources.collection([]), sinks.voltdb_procedure("P", resource="primary"))
    database = plan.sinks["out"].resource
    assert list(map(str, database.servers)) == ["one:21212", "two:7"]
    assert (database.request_timeout, database.connect_timeout) == (timedelta(seconds=0.25), timedelta(minutes=1))
    assert (database.max_outstanding_transactions, database.retry.retries) == (12, 5)
    assert reveal(database.auth.password) == "123456.10"


def test_a_faulty_resource_is_reported_once_at_its_own_line(write):
    file = write(
        "c.yaml", "resources:\n- name: voltdb\n  voltdb-client:\n    servers: a\n    client:\n      retri: {}\n"
    )
    assert problems_of(file, sources.collection([]), sinks.voltdb_procedure("P")) == [
        'c.yaml:6: resource "voltdb" has no option "client.retri"; did you mean "retry"?'
    ]


def test_code_completes_a_resource_of_the_file(write):
    pipeline = Pipeline("test", write("c.yaml", "resources:\n- name: voltdb\n  voltdb-client: {servers: a}\n"))
    pipeline.configure_resource("voltdb", resources.voltdb(request_timeout="2s"))
    pipeline.consume_from_source(sources.collection([])).terminate_with_sink(sinks.voltdb_procedure("P"), name="out")
    database = pipeline.plan().sinks["out"].resource
    assert (str(database.servers[0]), database.request_timeout) == ("a:21212", timedelta(seconds=2))


def test_helm_values_are_a_configuration(write):
    values = write(
        "values.yaml",
        """
        replicaCount: 2
        resources:
          limits: {cpu: 2}
        streaming:
          javaProperties:
            voltsp.parallelism: 3
          pipeline:
            className: hello.Greeting
            configurationSecure:
              token: from-the-secure-block
            configuration:
              sink:
                kafka:
                  topicName: topicA
                  bootstrapServers:
                    - serverA
                    - serverB
        """,
    )
    config = Configuration(values)
    sink = plan_of(config, sources.collection([])).sinks["out"]
    assert (sink.topic_name, sink.bootstrap_servers) == ("topicA", ["serverA", "serverB"])
    assert (config.get("className"), config.get("voltsp.parallelism")) == ("hello.Greeting", 3)
    assert str(ConfigError(f"it is {config.get('token')}")) == "it is ***"


def test_mqtt_oauth_is_read_in_voltsps_spelling(write):
    values = write(
        "values.yaml",
        """
        streaming:
          pipeline:
            configuration:
              sink:
                mqtt:
                  address: mqtt.example.com
                  oauth:
                    token-url: http://localhost:8080/token
                    client-id: test_client
                    client-secret: test_secret
                    scopes: test_client_access
        """,
    )
    sink = plan_of(values, sources.collection([]), sinks.mqtt(topic="out")).sinks["out"]
    assert str(sink.address) == "mqtt.example.com:1883"
    assert (str(sink.oauth.token_url), sink.oauth.client_id) == ("http://localhost:8080/token", "test_client")
    assert (reveal(sink.oauth.client_secret), list(sink.oauth.scopes)) == ("test_secret", ["test_client_access"])


def test_voltsps_kafka_options_are_honoured_or_said_to_have_no_effect(write, caplog):
    file = write(
        "c.yaml",
        """
        source:
          kafka:
            bootstrapServers: one:9092
            topicNames: in
            groupId: 12
            pollTimeout: 1s
            keyDeserializer: org.apache.kafka.common.serialization.LongDeserializer
            valueDeserializer: org.apache.kafka.common.serialization.StringDeserializer
        sink:
          voltdb: {cluster: read-by-the-application}
          kafka:
            topicName: out
            valueSerializer: org.apache.kafka.common.serialization.ByteBufferSerializer
            keyExtractor: "function process(record) { return record.length }"
        """,
    )
    plan = plan_of(file)
    source, sink = plan.source, plan.sinks["out"]
    assert (source.group_id, source.format.kind(), source.envelope) == ("12", "text", True)
    assert source.key_format.decoder(None, None)([b"\0\0\0\0\0\0\1\2"]) == ([258], [])
    assert (sink.format.kind(), sink.key("four")) == ("bytes", 4)
    assert 'c.yaml:6: "pollTimeout" has no effect' in caplog.text
    # Code that names a format expects plain values.
    assert not plan_of(file, sources.kafka(format="json")).source.envelope


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("valueSerializer: com.acme.OrderSerializer", 'does not run Java classes.*give a "format"'),
        ("keyExtractor: com.acme.Keys::of", "does not run Java; write the same in Python"),
        ("exceptionHandler: com.acme.Handler", 'give the pipeline "onError"'),
    ],
)
def test_java_is_refused_with_what_to_write(write, line, message):
    with pytest.raises(ConfigError, match=rf"c\.yaml:11: .*{message}"):
        plan_of(write("c.yaml", f"{KAFKA}    {line}\n"))


def test_processors_take_settings_from_the_configuration(write):
    from voltray import processors

    pipeline = Pipeline(
        "test", write("c.yaml", "processors:\n- javascript: {timeout: 1s}\n- javascript: {timeout: 2s}")
    )
    stream = pipeline.consume_from_source(sources.collection([]))
    for _ in range(2):
        stream = stream.process_with(processors.javascript("x => x"))
    stream.terminate_with_sink(sinks.stdout())
    assert [step.processor.timeout.seconds for step in pipeline.plan().steps("source")] == [1, 2]
