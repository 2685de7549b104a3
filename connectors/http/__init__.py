"""HTTP: a source that takes POST requests, and a sink that makes them."""
