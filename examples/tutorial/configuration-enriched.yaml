className: hello.EnrichedGreetingPipeline

# Greetings a second
tps: 5
