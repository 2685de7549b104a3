# voltray examples/yaml/greetings.yaml --system-property tps=20
version: 1
name: greeting-pipeline

source:
  generate:
    tps: ${tps:5}
    generator: |
      import random

      def process():
          return f"Hello, {random.choice(['Alice', 'Bob', 'Charlie', 'Diana', 'Eve'])}!"

processors:
  - python: builtins:str.upper

sink:
  stdout: {}
