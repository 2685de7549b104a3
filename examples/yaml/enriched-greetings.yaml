# One stage in each language. The JavaScript one needs the "javascript" extra.
version: 1
name: enriched-greeting-pipeline

source:
  generate:
    tps: ${tps:5}
    generator: |
      lambda n: f"Hello, {['Alice', 'Bob', 'Charlie', 'Diana', 'Eve'][n % 5]}!"

processors:
  - python: "lambda greeting: greeting.upper()"
  - javascript:
      script: |
        function process(greeting) {
          return `${greeting} [${Date.now()}]`;
        }
  # To SQL, a record that is not a mapping is the column "value".
  - filter: value NOT LIKE '%EVE%'

sink:
  stdout: {}
