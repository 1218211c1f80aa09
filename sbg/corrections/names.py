"""The names that a correction may have in a table."""

from sbg.corrections.base import Correction
from sbg.errors import UserError

DEFAULT_GENERATOR = "sbg-balanced"

# A reader of a table takes each of these names for one method. Stage 3 cannot import the generators' classes.
_OWNERS = {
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
        raise UserError(f"{kind.__name__} is called {method!r}; set its `method` to a name")
    name = "".join(filter(str.isprintable, method)).partition("@")[0].strip().casefold()
    if name in _OWNERS and _OWNERS[name] != f"{kind.__module__}.{kind.__qualname__}":
        raise UserError(f"a correction is called {method!r}, like a built-in method; give it its own name")
