"""Elasticsearch 7 and 8, through its bulk API."""
