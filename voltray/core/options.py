"""Options: one declaration serves Python keywords, YAML, validation and reference pages."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, PrivateAttr, ValidationInfo, model_validator
from pydantic.alias_generators import to_camel, to_snake
from pydantic_core import PydanticUndefined

from voltray.core.errors import ConfigError, suggestion

REQUIRED: Any = PydanticUndefined
"""The default of an option that code or the configuration must give. Type checkers then let code omit it."""


class _Deferred(type(BaseModel)):  # type: ignore[misc]
    """Calling an options class only notes its arguments, since the configuration may supply the rest."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            # `schema` is an option of ours, and a deprecated method of pydantic's.
            warnings.filterwarnings("ignore", message='Field name "schema"')
            return super().__new__(cls, *args, **kwargs)

    def __call__(cls, *args: Any, **given: Any) -> Any:
        positional = [name for name, field in cls.model_fields.items() if field.kw_only is False]
        if len(args) > len(positional):
            raise TypeError(f"{cls.kind()} takes {', '.join(positional) or 'nothing'} by position; name the rest")
        given = dict(zip(positional, args, strict=False)) | given
        options = cls.model_construct(**given)
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals.get("__name__", "").startswith("voltray."):
            caller = caller.f_back
        options._given = given
        options._place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        return options


if TYPE_CHECKING:
    _Model = BaseModel
else:

    class _Model(BaseModel, metaclass=_Deferred):
        model_config = ConfigDict(defer_build=True)


class Options(_Model):
    """Inert, picklable settings. They are validated when the plan is built, and connect to nothing.

    A field with `kw_only=False` may be given by position. `validation_alias=AliasChoices(...)` adds spellings.
    """

    model_config = ConfigDict(
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        loc_by_alias=False,
        arbitrary_types_allowed=True,
        validate_default=True,
        hide_input_in_errors=True,
    )

    role: ClassVar[str] = "options"
    """What this is, in messages and as the section of a configuration file: source, sink, emitter..."""

    _given: dict[str, Any] | None = PrivateAttr(default=None)
    _place: str = PrivateAttr(default="")

    @classmethod
    def kind(cls) -> str:
        """The name that users know: `KafkaSource` is "kafka"."""
        return to_snake(cls.__name__).removesuffix(f"_{cls.role}")

    @classmethod
    def by_field_name(cls, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Settings under their Python names, however they were spelled. Unknown names stay as they are."""
        names: dict[str, str] = {}
        for name, field in cls.model_fields.items():
            others = field.validation_alias.choices if isinstance(field.validation_alias, AliasChoices) else []
            names |= dict.fromkeys([name, to_camel(name), name.replace("_", "-"), *map(str, others)], name)
        return {names.get(key, key): value for key, value in settings.items()}

    @classmethod
    def fallback_settings(cls, source: Options, own: Mapping[str, Any]) -> dict[str, Any]:
        """Settings to borrow from the pipeline's source where `own`, from code and configuration, lacks them."""
        return {}

    def given(self) -> dict[str, Any]:
        """The options that were set, by field name."""
        if self._given is None:
            return {name: getattr(self, name) for name in self.model_fields_set}
        return self.by_field_name(self._given)

    def validated(self, settings: Mapping[str, Any] | None = None, context: dict[str, Any] | None = None) -> Self:
        """A checked copy that holds `settings` in place of the given options, and shares private attributes."""
        checked = self.model_validate(self.given() if settings is None else settings, context=context)
        checked.__pydantic_private__ = {**(self.__pydantic_private__ or {}), "_given": None}
        return checked

    @model_validator(mode="wrap")
    @classmethod
    def _normalise(cls, value: Any, handler: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str) and issubclass(cls, Resource):
            resources = (info.context or {}).get("resources", {})
            if value not in resources:
                raise ValueError(f'there is no resource named "{value}"{suggestion(value, resources)}')
            value = resources[value]
        if isinstance(value, cls):
            return value if value._given is None else value.validated(context=info.context)
        if isinstance(value, Mapping):
            value = cls.by_field_name(value)
            if info.context is not None:
                # Lets the message for an unknown key suggest from the block that it stands in.
                info.context.setdefault("owners", {}).update(dict.fromkeys(value.keys() - cls.model_fields.keys(), cls))
        return handler(value)


class Resource(Options):
    """Connection settings that several connectors share. An option of this type also accepts a resource's name."""

    role = "resource"


O = TypeVar("O", bound=Options)  # noqa: E741


def require_options(value: O, kind: Any) -> O:
    """Catch a missing call, as in `sinks.stdout`, or a source given for a sink, where the mistake is made."""
    if isinstance(value, type) and issubclass(value, kind):
        raise ConfigError(f"call the {kind.role}, as in {kind.role}s.{value.kind()}()")
    if not isinstance(value, kind):
        found = f'the {value.role} "{value.kind()}"' if isinstance(value, Options) else f"a {type(value).__name__}"
        raise ConfigError(f"expected one of voltray.{kind.role}s, not {found}")
    return value
