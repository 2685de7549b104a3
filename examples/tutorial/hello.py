"""The tutorial's five pipelines. Each configuration file beside this one names its class."""

import random
import time

from voltray import Pipeline, ProcedureRequest, sinks, sources

NAMES = ["Alice", "Bob", "Charlie", "Diana", "Eve"]


def greeting() -> str:
    return f"Hello, {random.choice(NAMES)}!"


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class GreetingPipeline:
    def define(self, pipeline: Pipeline) -> None:
        (
            pipeline.with_name("greeting-pipeline")
            .consume_from_source(sources.generate(greeting, tps=pipeline.config.get("tps", 5)))
            .process_with(str.upper)
            .terminate_with_sink(sinks.stdout())
        )


class EnrichedGreetingPipeline:
    def define(self, pipeline: Pipeline) -> None:
        (
            pipeline.with_name("enriched-greeting-pipeline")
            .consume_from_source(sources.generate(greeting, tps=pipeline.config.get("tps", 5)))
            .process_with(str.upper)
            .process_with(lambda text: f"{text} [{now_ms()}]")
            .process_with(lambda text: None if "EVE" in text else text)
            .terminate_with_sink(sinks.stdout())
        )


class KafkaGreetingPipeline:
    def define(self, pipeline: Pipeline) -> None:
        (
            pipeline.with_name("kafka-greeting-pipeline")
            .consume_from_source(sources.kafka(format="text"))
            .process_with(str.upper)
            .terminate_with_sink(sinks.stdout())
        )


class KafkaToKafkaPipeline:
    def define(self, pipeline: Pipeline) -> None:
        (
            pipeline.with_name("kafka-to-kafka-pipeline")
            .consume_from_source(sources.kafka(format="text"))
            .process_with(str.upper)
            .terminate_with_sink(sinks.kafka(pipeline.config.get("outputTopic", "greetings-output")))
        )


def insert_greeting(line: str) -> ProcedureRequest:
    """A line is `sender|recipient|message`. A shorter one is for the world, and is its own message."""
    parts = [part.strip() for part in line.split("|", 2)]
    sender, recipient, message = parts + ["World", line][len(parts) - 1 :]
    return ProcedureRequest("InsertGreeting", [sender, recipient, message, now_ms()])


class KafkaToVoltPipeline:
    def define(self, pipeline: Pipeline) -> None:
        (
            pipeline.with_name("kafka-to-volt-pipeline")
            .configure_resource("voltdb")
            .consume_from_source(sources.kafka(format="text"))
            .process_with(insert_greeting)
            .terminate_with_sink(sinks.voltdb_procedure(resource="voltdb"))
        )
