"""The settings of recipe `balanced`, and how its steps follow the size of the data."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from sbg.corrections.generator import Recipe

_SMALLEST_BATCH, _LARGEST_BATCH = 32, 1024
_FEWEST_ITERATIONS, USUAL_ITERATIONS = 400, 1000


class BalancedRecipe(Recipe):
    """The paper's game, aimed at A@K."""

    name: Literal["balanced"] = "balanced"
    alpha: NonNegativeFloat = 2.0
    iterations: PositiveInt = 2000
    generator_rate: PositiveFloat = 6e-3
    critic_steps: PositiveInt = 1
    weight_decay: NonNegativeFloat = 0.6
    passes: PositiveInt = 12
    members: PositiveInt = 2
    layers: PositiveInt = 1
    width: PositiveInt = 256
    dropout: float = Field(default=0.3, ge=0, lt=1)
    layout: bool = True
    image_weights: bool = True
    shared_weights: bool = True

    def batch_size(self, rows: int) -> int:
        return min(max(rows * self.passes // self.iterations, _SMALLEST_BATCH), _LARGEST_BATCH)

    def sized_for(self, rows: int) -> Self:
        """Unless they are set: the usual iterations, or as many as the smallest or largest batches need."""
        if "iterations" in self.model_fields_set:
            return self
        seen = rows * self.passes
        needed = min(max(USUAL_ITERATIONS, seen // _LARGEST_BATCH), seen // _SMALLEST_BATCH)
        return self.model_copy(update={"iterations": min(max(needed, _FEWEST_ITERATIONS), self.iterations)})
