className: hello.GreetingPipeline

# Greetings a second
tps: 5
