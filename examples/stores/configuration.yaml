source:
  kafka:
    bootstrapServers: localhost:9092
    startingOffset: earliest

resources:
  - name: voltdb
    voltdb:
      servers: localhost:21212
