"""What every dialect's bodies share. Null means absent, and unknown fields are ignored.

Every field has a limit: a plain `str` is short, and `List` and `Map` hold `bounds.ITEMS`.
"""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from minimoe.server import bounds

T = TypeVar("T")
Object = dict[str, Any]
# Without `fail_fast`, a million bad entries would make a million errors.
List = Annotated[list[T], Field(fail_fast=True, max_length=bounds.ITEMS)]
Map = Annotated[Object, Field(max_length=bounds.ITEMS)]
Text = Annotated[str, Field(max_length=bounds.BODY_BYTES)]  # for the model, whose context is the real limit
Tokens = Annotated[List[StrictInt], Field(max_length=bounds.PROMPT_TOKENS)]
TokenSet = Annotated[List[StrictInt], Field(max_length=bounds.TOKEN_IDS)]
StopStrings = Annotated[List[str], Field(max_length=bounds.STOP_STRINGS)]


class Schema(BaseModel):
    # Frozen, so that a default is shared, not copied for each request.
    model_config = ConfigDict(frozen=True, str_max_length=bounds.NAME_LENGTH)
    # Fields of the dialect that would change the answer, each with the value that would not.
    unsupported: ClassVar[Object] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        for name in sorted(fields.keys() & cls.unsupported.keys()):
            if fields[name] != cls.unsupported[name]:
                hint = ": use structured_outputs" if name.startswith("guided_") else ""
                raise ValueError(f"{name} is not supported{hint}")
        return fields


class Addressed(Schema):
    model: str | None = None
