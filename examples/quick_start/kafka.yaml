className: kafka_sums
source:
  kafka:
    bootstrapServers: localhost:9092
    topicNames: events
    groupId: my-group
sink:
  kafka:
    topicName: output
