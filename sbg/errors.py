"""The errors that a user can fix."""

NO_LOGITS = "split train was imported from annotations and has no logits of the model"


class UserError(ValueError):
    """A mistake in the user's files or options. Its message is one line: file, record, cause and fix."""


class CannotFitError(UserError):
    """The cache lacks something that a correction needs."""


class CacheError(ValueError):
    """A cache that cannot be used as asked. Its message is one line: place, cause and fix."""


class DamageError(CacheError):
    """Committed data is missing, cut short or altered."""
