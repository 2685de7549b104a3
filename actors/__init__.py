"""Runs the engine's nodes as Ray actors. Nothing else imports Ray."""

import os

# Ray reads these when it is imported. Under `uv run` it would upload the current folder for every worker.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
