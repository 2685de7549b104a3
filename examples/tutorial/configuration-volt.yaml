className: hello.KafkaToVoltPipeline

source:
  kafka:
    bootstrapServers:
      - "localhost:9092"
    topicNames:
      - "greetings"
    groupId: "voltsp-hello"
    startingOffset: "EARLIEST"

resources:
  - name: voltdb
    voltdb-client:
      servers:
        - "localhost:21212"
