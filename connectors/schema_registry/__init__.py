"""Formats whose messages name their schema in a registry that speaks Confluent's API."""
