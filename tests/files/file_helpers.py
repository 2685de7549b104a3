from voltray import Pipeline, sinks, sources
from voltray.testing import run


def read(path, parallelism=1, **options):
    """The records of a file source, and its dead letters."""
    kept, dead = sinks.memory(), sinks.memory()
    pipeline = Pipeline("read")
    pipeline.on_error(dead_letter=dead)
    pipeline.consume_from_source(sources.file(path, **options)).terminate_with_sink(kept)
    run(pipeline, parallelism=parallelism)
    return kept.records, dead.records


def write(records, sink, name="write"):
    """Returns the dead letters."""
    dead = sinks.memory()
    pipeline = Pipeline(name)
    pipeline.on_error(dead_letter=dead)
    pipeline.consume_from_source(sources.collection(records)).terminate_with_sink(sink)
    run(pipeline)
    return dead.records


def saved(folder, content, name="input"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
