"""A config's options: its fields that are away from their defaults.

Where a field chooses between named parts, each choice is an option, such as "positions=rotary".
"""

from typing import Literal, get_origin

from triptych_specs.config import TransformerConfig


def options_of(config: TransformerConfig) -> list[str]:
    """The options that a config uses, in the order of its fields."""
    return [
        f"{name}={value}" if get_origin(field.annotation) is Literal else name
        for name, field in type(config).model_fields.items()
        if (value := getattr(config, name)) != field.default
    ]
