"""Secrets from AWS Secrets Manager."""

from __future__ import annotations

import logging
from functools import cached_property
from typing import Any

_TIMEOUT_SECONDS = 5


class SecretsManager:
    """Asks for each secret once. The region, endpoint and credentials are found as by AWS's own tools."""

    def __init__(self) -> None:
        self._known: dict[str, str | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SecretsManager, ()

    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        # At the debug level this logger prints each response, with the secret in it.
        logging.getLogger("botocore.parsers").setLevel(logging.INFO)
        patience = Config(connect_timeout=_TIMEOUT_SECONDS, read_timeout=_TIMEOUT_SECONDS, retries={"max_attempts": 2})
        return boto3.Session().client("secretsmanager", config=patience)

    def secret(self, name: str) -> str | None:
        """`None` if there is no such secret. Any other failure is a `ValueError`, so that no default hides it."""
        if name not in self._known:
            self._known[name] = self._fetch(name)
        return self._known[name]

    def _fetch(self, name: str) -> str | None:
        try:
            from botocore.exceptions import BotoCoreError, ClientError
        except ModuleNotFoundError:
            raise ValueError(f'${{aws:{name}}} needs boto3: install voltray with the "aws" extra') from None
        try:
            answer = self._client.get_secret_value(SecretId=name)
        except (BotoCoreError, ClientError) as error:
            if isinstance(error, ClientError) and error.response["Error"]["Code"] == "ResourceNotFoundException":
                return None
            raise ValueError(f"${{aws:{name}}} cannot be read: {error}") from None
        if "SecretString" not in answer:
            raise ValueError(f"${{aws:{name}}} is a binary secret, and a setting needs text")
        return str(answer["SecretString"])
