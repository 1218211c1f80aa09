"""The errors that a user can fix."""

import sys
from pathlib import Path

NO_LOGITS = "split train was imported from annotations and has no logits of the model"
NO_YOLO = (
    "sbg does not read the weights of Ultralytics' YOLO; run the detector yourself, and give its boxes to "
    "`sbg predict --boxes`, or write your model's outputs with `sbg.CacheWriter`"
)


class UserError(ValueError):
    """A mistake in the user's files or options. Its one line names the place, the cause and the fix."""


class CannotFitError(UserError):
    """The cache lacks something that a correction needs."""


class CacheError(UserError):
    """A cache that cannot be used as asked. Its one line names the place, the cause and the fix."""


class DamageError(CacheError):
    """A file of the cache is missing, cut short or changed."""


def refuse_detector_file(name: Path | str) -> None:
    """Refuse a single file of weights where a pretrained detector of the transformers library is expected."""
    if Path(name).is_file() or (Path(name).suffix == ".pt" and not Path(name).is_dir()):
        raise UserError(
            f"detector {name}: a pretrained detector must be a hub name or a folder "
            f"of the transformers library, and not a single file. Note that {NO_YOLO}"
        )


def pip_install(arguments: str) -> str:
    """Return the command that installs into the running Python. A bare `pip` may belong to another one."""
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f"`{python} -m pip install {arguments}`"
