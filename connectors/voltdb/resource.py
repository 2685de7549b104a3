"""How to reach a VoltDB cluster, and the options that every VoltDB connector has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AliasChoices, Field, model_validator

from voltray.core.addresses import Address, AddressRule, address
from voltray.core.options import REQUIRED, Options, Resource
from voltray.core.security import OptionalLogin, OptionalSsl
from voltray.core.values import Duration


class Retry(Options):
    """Waits between tries, which double. An outage is waited out however long it lasts."""

    retries: int = Field(
        default=3, ge=0, description="How often to repeat a call that fails with no cause given, before it is bad."
    )
    backoff_delay: Duration = Field(default="50ms", description="The first wait.")
    max_backoff_delay: Duration = Field(default="3s", description="The longest wait.")


class ClientSettings(Options):
    """All but the servers, which VoltSP keeps in a block named "client"."""

    auth: OptionalLogin = Field(default=None, description="The user name and password.")
    ssl: OptionalSsl = Field(default=None, description="TLS settings, or true for the defaults.")
    max_transactions_per_second: float | None = Field(
        default=None, gt=0, description="The most calls a second for each stage, shared among its actors."
    )
    max_outstanding_transactions: int = Field(
        default=5000, gt=0, description="The most unanswered calls from one actor to one server."
    )
    connect_timeout: Duration = Field(default="5s", description="How long connecting and logging in may take.")
    request_timeout: Duration = Field(
        default="30s", description="How long a server may leave all our calls unanswered before it counts as lost."
    )
    retry: Retry = Field(default_factory=Retry, description="Waits between tries.")


class VoltdbResource(ClientSettings, Resource):
    """A VoltDB cluster. One server is enough; list them all for failover, and to send calls straight to leaders."""

    servers: Annotated[Sequence[Address | str], AddressRule(port=21212, many=True)] = Field(
        default=REQUIRED, kw_only=False, description="Each as host or host:port. No other address is ever dialled."
    )
    client: ClientSettings | None = Field(default=None, description="The other options, in a block as in VoltSP.")

    @model_validator(mode="after")
    def _unpack_client(self) -> Self:
        for name in self.client.model_fields_set - self.model_fields_set if self.client else ():
            setattr(self, name, getattr(self.client, name))
        return self

    def where(self) -> str:
        return f"VoltDB at {','.join(str(address(server)) for server in self.servers)}"


if TYPE_CHECKING:
    ResourceChoice = VoltdbResource | str
else:
    ResourceChoice = VoltdbResource


class UsesVoltdb(Options):
    """The base of every VoltDB connector's options."""

    resource: ResourceChoice = Field(
        default="voltdb",
        validation_alias=AliasChoices("resource", "voltClientResource", "voltClientResourceRef"),
        description="A VoltDB resource, or the name of one.",
    )

    @model_validator(mode="before")
    @classmethod
    def _gather_resource(cls, settings: Any) -> Any:
        """Older VoltSP files give the resource's options on the connector itself."""
        if not isinstance(settings, Mapping) or "servers" not in settings or "resource" in cls.by_field_name(settings):
            return settings
        inline = {key: settings[key] for key in ("servers", "client") if key in settings}
        return {key: value for key, value in settings.items() if key not in inline} | {"resource": inline}

    def database(self) -> VoltdbResource:
        assert isinstance(self.resource, VoltdbResource)
        return self.resource
