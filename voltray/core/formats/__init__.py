"""Formats turn messages into records and back. Every connector that carries bytes shares them."""
