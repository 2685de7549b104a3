"""VoltDB: the resource, a client that works on whole batches, and the connectors on top of it."""
