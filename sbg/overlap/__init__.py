"""Finding which images are the same, so that no table is scored on an image that was trained or tuned on.

docs/concepts/overlap.md explains the rule.
"""
