# The sink takes its servers from the source.
version: 1
name: kafka-to-kafka-pipeline

source:
  kafka:
    bootstrapServers: ${bootstrap.servers:localhost:9092}
    topicNames: ${topic:greetings}
    groupId: ${group:voltray-kafka-to-kafka}
    format: text

processors:
  - select: upper(value)

sink:
  kafka:
    topicName: ${outputTopic:greetings-output}
    format: text
