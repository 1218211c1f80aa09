"""The settings of the two recipes. Fields beyond their defaults exist for `sbg ablate`."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

_SMALLEST_BATCH, _LARGEST_BATCH = 32, 1024
_FEWEST_ITERATIONS = 400


class CommonRecipe(BaseModel):
    """What Algorithm 1 of the paper needs, at the paper's values.

    Attributes:
        alpha: the weight of the cross-entropy beside the critic's verdict.
        margin: the paper's ε, by which a constructed bias makes the true class lead.
        critic: without one, `paper` regresses on the constructed biases and `balanced` has its
            cross-entropy alone.
        region: whose features the generator reads: the pair's union, the whole image's, or none.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    iterations: PositiveInt = 4000
    alpha: float = 0.075
    margin: float = 1e-4
    generator_rate: float = 1e-4
    generator_steps: PositiveInt = 1
    critic: bool = True
    critic_rate: float = 5e-4
    critic_steps: PositiveInt = 5
    critic_layers: PositiveInt = 3
    critic_clip: float = 0.01
    region: Literal["union", "image", "none"] = "union"


class PaperRecipe(CommonRecipe):
    """The method as printed.

    Attributes:
        foreground_share: None for batches of 16 images; else batches of 512 rows with this share.
        sliding: convolve along the class axis, in place of taking the classes as channels.
        encoder_layers: transformer layers in φ.
        separate_inputs: give the generator z, φ(f) and the global bias side by side, not their sum.
        before_frequency: correct the logits without the model's frequency term, then add it back.
    """

    name: Literal["paper"] = "paper"
    generator_layers: PositiveInt = 5
    global_bias: bool = True
    foreground_share: float | None = None
    sliding: bool = False
    encoder_layers: int = 1
    train_encoder: bool = False
    separate_inputs: bool = False
    before_frequency: bool = False


class BalancedRecipe(CommonRecipe):
    """The same game, aimed at A@K. docs/method.md gives the reasons.

    Attributes:
        passes: how often training sees each foreground row; the batch size follows from it.
        members: small networks in each of the generator's two committees.
        layout: whether the generator reads the pair's labels and boxes.
        image_weights: whether a hit counts for more in an image that is likely to have few relations.
    """

    name: Literal["balanced"] = "balanced"
    alpha: float = 2.0
    generator_rate: float = 3e-3
    weight_decay: float = 0.25
    passes: PositiveInt = 12
    members: PositiveInt = 2
    width: PositiveInt = 256
    dropout: float = 0.15
    layout: bool = True
    image_weights: bool = True

    def batch_size(self, rows: int) -> int:
        """For a split of `rows` foreground rows."""
        return min(max(rows * self.passes // self.iterations, _SMALLEST_BATCH), _LARGEST_BATCH)

    def sized_for(self, rows: int) -> Self:
        """With fewer iterations if even the smallest batches would pass over the rows too often.

        A number of iterations that the user gave is kept.
        """
        if "iterations" in self.model_fields_set:
            return self
        enough = max(rows * self.passes // _SMALLEST_BATCH, _FEWEST_ITERATIONS)
        return self.model_copy(update={"iterations": min(self.iterations, enough)})


Recipe = Annotated[PaperRecipe | BalancedRecipe, Field(discriminator="name")]
RECIPES: dict[str, Recipe] = {"balanced": BalancedRecipe(), "paper": PaperRecipe()}
