# Totals for each auction and each ten seconds, exactly once. Late and malformed bids go to a topic of their own.
version: 1
name: bids-per-auction

source:
  kafka:
    bootstrapServers: ${bootstrap.servers:localhost:9092}
    topicNames: ${topic:bids}
    groupId: ${group:bids-per-auction}
    format: json
    schema: {auction: int, price: int, ts: int}

processors:
  - filter: price > 0
  - window:
      tumbling: {size: 10s, time: ts, grace: 2s}
      keyBy: auction
      aggregate: count(*) AS bids, sum(price) AS total, max(price) AS highest
  - withColumns: total / bids AS average

sink:
  kafka:
    topicName: ${outputTopic:bids-per-auction}
    key: auction
    exactlyOnce: true

onError:
  deadLetter:
    kafka:
      topicName: ${deadTopic:bids.dead}
