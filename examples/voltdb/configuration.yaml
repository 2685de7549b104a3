# Serves every example here: each reads payments such as {"card": 7, "amount": 250}.
source:
  kafka:
    bootstrapServers: localhost:9092
    topicNames: payments

resources:
  - name: voltdb
    voltdb:
      servers: localhost:21212
