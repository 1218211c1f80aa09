"""The saved corrections of release 0.2.0, which had an attribute for their requested settings."""

from typing import Any


def upgraded_attributes(values: dict[str, Any]) -> dict[str, Any]:
    if "requested_settings" not in values:
        return values
    others = {name: value for name, value in values.items() if name != "requested_settings"}
    return others | {"_before_fit": values["requested_settings"]}
