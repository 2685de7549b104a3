"""Windows: source nodes pre-aggregate each batch, and emitter nodes merge those partial aggregates."""
