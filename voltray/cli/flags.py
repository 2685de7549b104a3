"""The flags that say which pipeline is meant and how it is configured. They are spelled as VoltSP's."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

SecureFile = Annotated[
    Path | None,
    typer.Option(
        "--config-secure", "--configSecure", "-cs", help="A second configuration file, whose values are never logged."
    ),
]
Properties = Annotated[
    list[str] | None,
    typer.Option("--system-property", metavar="KEY=VALUE", help="Override a setting, or give ${KEY} its value."),
]
Licence = Annotated[str | None, typer.Option("--license", "-l", help="Has no effect: voltray needs no licence.")]
