"""Pipelines defined in YAML. They are built through the same builder and option models as those in Python."""

from voltray.definitions.definition import load_definition

__all__ = ["load_definition"]
