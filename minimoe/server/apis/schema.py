"""What every dialect's bodies share. Null means absent, and unknown fields are ignored."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]  # or a million bad entries would make a million errors
TokenIds = List[StrictInt]
Object = dict[str, Any]


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True)  # so that a default is shared, not copied for each request
    # Fields of OpenAI's or vLLM's that would change the answer, each with the value that would not.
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
