"""Runs pipelines under load while breaking things, then checks every record against its guarantee."""
