"""The entries of `sbg.toml` that earlier releases wrote and today's sbg no longer has."""

from typing import Any

from sbg.errors import UserError


def upgraded_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """The contents of a settings file, with `rtpb = true` as `debias = "rtpb"`."""
    train = fields.get("train")
    if not isinstance(train, dict) or not isinstance(train.get("rtpb"), bool):
        return fields
    train = dict(train)
    if train.pop("rtpb"):
        if train.get("debias", "none") not in ("none", "rtpb"):
            raise UserError(
                f"train.rtpb and train.debias = {train['debias']!r} ask for two methods; remove one"
            )
        train["debias"] = "rtpb"
    return fields | {"train": train}
