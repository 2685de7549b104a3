"""The processors behind the verbs of a stream."""
