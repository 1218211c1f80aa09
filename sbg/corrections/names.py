"""The names that a correction may have in a table."""

from sbg.core.errors import UserError
from sbg.corrections.base import Correction

DEFAULT_GENERATOR = "sbg-balanced"

# In a table, each of these names must always mean the same method. The classes are given by name, because
# stage 3 must not import the generators' classes.
_BUILT_IN_CLASSES = {
    "none": "sbg.corrections.baselines.Uncorrected",
    "logit-adjust": "sbg.corrections.baselines.LogitAdjust",
    "dlfe": "sbg.corrections.baselines.Dlfe",
    "reweight": "sbg.corrections.baselines.Reweight",
    "inf": "sbg.corrections.inf.Inf",
    DEFAULT_GENERATOR: "sbg.train_bgan.balanced.BalancedGenerator",
    "sbg-paper": "sbg.train_bgan.paper.PaperGenerator",
}


def check_name(correction: Correction) -> None:
    """Refuse an empty name, and the name of a built-in method on any other class."""
    kind, method = type(correction), correction.method
    if not isinstance(method, str) or not method.strip():
        raise UserError(
            f"{kind.__name__}.method is {method!r}, which is not a name; set it to a non-empty string"
        )
    name = "".join(filter(str.isprintable, method)).strip().casefold()
    others = (
        taken for taken, path in _BUILT_IN_CLASSES.items() if path != f"{kind.__module__}.{kind.__qualname__}"
    )
    if any(f"{name}@".startswith(f"{taken}@") for taken in others):
        raise UserError(
            f"a correction is called {method!r}, like a built-in method; give the correction its own name"
        )
