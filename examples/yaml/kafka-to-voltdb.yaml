# Takes lines like "Alice|Bob|Hello!". The tables are in schema.sql.
version: 1
name: kafka-to-volt-pipeline

resources:
  - name: voltdb
    voltdb-client:
      servers: ${voltdb.servers:localhost:21212}

source:
  kafka:
    bootstrapServers: ${bootstrap.servers:localhost:9092}
    topicNames: ${topic:greetings}
    groupId: ${group:voltray-kafka-to-voltdb}
    format: text

processors:
  - python:
      script: |
        import time

        def process(line):
            sender, recipient, message = (*line.split("|", 2), None, None)[:3]
            parts = [sender, recipient or "World", message or line]
            return ProcedureRequest("InsertGreeting", [*map(str.strip, parts), time.time_ns() // 1_000_000])

sink:
  voltdb-procedure:
    voltClientResource: voltdb
