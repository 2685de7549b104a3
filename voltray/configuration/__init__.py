"""Configuration files, and how they complete the options given in code."""

from voltray.configuration.configuration import Configuration

__all__ = ["Configuration"]
