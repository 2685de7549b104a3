# In VoltSP's spelling: with a deserializer, a stage gets the whole Kafka record.
version: 1
name: kafka-greeting-pipeline

source:
  kafka:
    bootstrapServers: ${bootstrap.servers:localhost:9092}
    topicNames: ${topic:greetings}
    groupId: ${group:voltray-hello}
    startingOffset: EARLIEST
    keyDeserializer: org.apache.kafka.common.serialization.StringDeserializer
    valueDeserializer: org.apache.kafka.common.serialization.StringDeserializer

processors:
  - python:
      script: |
        def process(record):
            return record.getValue().upper()

sink:
  stdout: {}
