className: hello.KafkaGreetingPipeline

source:
  kafka:
    bootstrapServers:
      - "localhost:9092"
    topicNames:
      - "greetings"
    groupId: "voltsp-hello"
    startingOffset: "EARLIEST"

sink:
  kafka:
    topicName: "greetings-output"
    bootstrapServers: "localhost:9092"

outputTopic: "greetings-output"
