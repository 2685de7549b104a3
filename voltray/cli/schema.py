"""The `schema` command."""

from __future__ import annotations

import json


def schema() -> None:
    """Print the JSON Schema of YAML pipelines, with every installed connector, for editors."""
    from voltray.definitions.schema import json_schema

    print(json.dumps(json_schema(), indent=2))
