"""The largest input that sbg accepts. Anything larger is refused before the long work starts."""

MAX_IMAGE_PIXELS = 250_000_000
MAX_BOXES_PER_IMAGE = 1_000
MAX_CLASSES = 200_000
MAX_PREDICATES = 50_000
MAX_K = 1_000_000
