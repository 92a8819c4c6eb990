"""Checks the tags that users add to records, in a pipeline's `tags` or in a rule's `labels`."""

from typing import Annotated

from gpustream.fields.lookup import value_type
from gpustream.records import BUILT_IN_TAGS, VALUE_TYPES

LONGEST_TAG = 1024


def _tag_name(name: str) -> str:
    if name in BUILT_IN_TAGS:
        raise ValueError("gpustream sets this tag itself; choose another name")
    # InfluxDB refuses these, and version 3 refuses a tag that is named like a value.
    if name == "time" or name.startswith("_") or name in VALUE_TYPES or value_type(name):
        raise ValueError("this name is reserved; choose another")
    return name


def _short(text: str) -> str:
    if len(text) > LONGEST_TAG:
        raise ValueError(f"a tag can have at most {LONGEST_TAG} characters")
    return text


TagText = Annotated[str, _short]
UserTags = dict[Annotated[TagText, _tag_name], TagText]
