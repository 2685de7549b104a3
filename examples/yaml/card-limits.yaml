# Asks VoltDB for each payment's limit, and routes on the answer. The tables are in schema.sql.
version: 1
name: card-limits

resources:
  - name: voltdb
    voltdb-client:
      servers: ${voltdb.servers:localhost:21212}

source:
  collection:
    elements:
      - {card: 1, amount: 40}
      - {card: 2, amount: 900}
      - {card: 1, amount: 700}

emitter:
  voltdb-procedure:
    voltClientResource: voltdb
    procedureName: CardLimit
    parameters: [card]
    rowsOf: 0
  triggers:
    - trigger: onEachResponse
      routes:
        - when: amount > MOST
          processors:
            - select: card, amount
          sink:
            voltdb-bulk-insert: {table: refused_payments}
        - sink: stdout
