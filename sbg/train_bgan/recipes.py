"""The settings of both recipes. The manual's reference is generated from their docstrings."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from sbg.core.errors import UserError

_SMALLEST_BATCH, _LARGEST_BATCH = 32, 1024
_FEWEST_ITERATIONS, USUAL_ITERATIONS = 400, 1000


class Recipe(BaseModel):
    """What Algorithm 1 of the paper needs, at the paper's values."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    regresses_without_critic: ClassVar[bool] = False

    name: str
    iterations: PositiveInt = 4000
    """The number of training iterations."""
    alpha: NonNegativeFloat = 0.075
    """The weight α of the cross-entropy beside the critic's score."""
    margin: PositiveFloat = 1e-4
    """The margin ε by which a constructed bias makes the true class win."""
    generator_rate: PositiveFloat = 1e-4
    """The learning rate of the generator."""
    generator_steps: PositiveInt = 1
    """The number of generator steps in one iteration."""
    critic: bool = True
    """Whether there is a critic. Without one, `paper` trains the generator to predict the constructed bias
    directly, and `balanced` uses only the cross-entropy."""
    critic_rate: PositiveFloat = 5e-4
    """The learning rate of the critic."""
    critic_steps: PositiveInt = 5
    """The number of critic steps in one iteration."""
    critic_layers: PositiveInt = 3
    """The number of layers of the critic."""
    critic_clip: PositiveFloat = 0.01
    """The critic's weights are clipped to plus or minus this value."""
    conditional_critic: bool = False
    """Whether the critic also sees the pair's logits and its label."""
    region: Literal["union", "image", "none"] = "union"
    """The region whose feature the generator reads."""

    def sized_for(self, rows: int) -> Self:
        """Return this recipe with the iterations that suit a train split of `rows` relations."""
        return self


class PaperRecipe(Recipe):
    """The method as the paper prints it. It leaves `start`, `foreground_share` and `critic_clip` open."""

    regresses_without_critic: ClassVar[bool] = True

    name: Literal["paper"] = "paper"
    critic_clip: PositiveFloat = 0.015
    generator_layers: PositiveInt = 5
    """The number of layers of the generator."""
    global_bias: bool = True
    """Whether the global bias `b_glo` is used."""
    start: Literal["global", "zero"] = "global"
    """Whether the generator's output starts at `b_glo` or at zero."""
    foreground_share: Annotated[float, Field(ge=0, le=1)] | Literal["images"] | None = 0.25
    """The share of related pairs in a batch of 256 pairs. With `images`, a batch holds all the pairs of 16
    images."""
    sliding: bool = False
    """Whether the convolutions slide along the class axis. Otherwise the classes are their channels."""
    encoder_layers: NonNegativeInt = 1
    """The number of transformer layers of φ."""
    train_encoder: bool = False
    """Whether φ is trained together with the generator. No loss reaches φ unless the generator reads `φ(f)`,
    so the generator then gets summed inputs, or separate ones if you ask for those."""
    summed_inputs: bool = False
    """Whether the generator gets only the sum `z + φ(f) + b_glo`, as in the authors' working version.
    Otherwise it reads the union feature `f` itself."""
    separate_inputs: bool = False
    """Whether the generator gets `φ(f)` in place of `f`, beside `z` and `b_glo`."""
    before_frequency: bool = False
    """Whether the model's frequency term is taken out of the logits first, and added back afterwards."""

    @field_validator("separate_inputs")
    @classmethod
    def _refuse_two_kinds_of_input(cls, separate_inputs: bool, info: ValidationInfo) -> bool:
        if separate_inputs and info.data.get("summed_inputs"):
            raise ValueError("the inputs cannot be both separate and summed, so leave out one of the two")
        return separate_inputs

    @property
    def reads_feature(self) -> bool:
        """Whether the generator reads the feature itself, and not only `φ(f)`."""
        return not (self.summed_inputs or self.separate_inputs or self.train_encoder)


class BalancedRecipe(Recipe):
    """The settings of the default recipe, which optimises A@K."""

    name: Literal["balanced"] = "balanced"
    alpha: NonNegativeFloat = 2.0
    iterations: PositiveInt = 2000
    """The number of training iterations. For `balanced`, the default is only an upper limit. It usually
    takes 1,000, and from 400 to 2,000 on a very small or very large train split."""
    generator_rate: PositiveFloat = 6e-3
    critic_steps: PositiveInt = 1
    weight_decay: NonNegativeFloat = 0.6
    """The weight decay of AdamW. A run of more than 1,000 iterations gets less, in proportion."""
    passes: PositiveInt = 12
    """How often training sees each relation. The batch size follows from this, within 32 and 1,024. So a
    split of more than 170,000 relations gets fewer passes, unless you give more iterations."""
    members: PositiveInt = 2
    """The number of networks in each ensemble."""
    layers: PositiveInt = 1
    """The number of hidden layers of each network."""
    width: PositiveInt = 256
    """The width of those layers."""
    dropout: float = Field(default=0.3, ge=0, lt=1)
    """The dropout of the hidden layers. The inputs get two thirds of it."""
    layout: bool = True
    """Whether the generator reads labels and boxes."""
    image_weights: bool = True
    """Whether the generator predicts the image weight `u`."""
    shared_weights: bool = True
    """Whether predicates with a common word share weights, and a class shares them as subject and object."""
    calibrate: bool = True
    """Whether `u` and `π'` are calibrated on val."""

    def batch_size(self, rows: int) -> int:
        return min(max(rows * self.passes // self.iterations, _SMALLEST_BATCH), _LARGEST_BATCH)

    def sized_for(self, rows: int) -> Self:
        """Keep iterations that the user has set. Otherwise choose them so that the batch size is allowed."""
        if "iterations" in self.model_fields_set:
            return self
        seen = rows * self.passes
        needed = min(max(USUAL_ITERATIONS, seen // _LARGEST_BATCH), seen // _SMALLEST_BATCH)
        return self.model_copy(update={"iterations": min(max(needed, _FEWEST_ITERATIONS), self.iterations)})


DEFAULT_RECIPES = {recipe.name: recipe for recipe in (BalancedRecipe(), PaperRecipe())}


def resolve_recipe(recipe: Recipe | str, settings: Mapping[str, Any] = {}) -> Recipe:
    """Return `recipe`, or the recipe of that name, with those `settings` that are not None."""
    if isinstance(recipe, str):
        if recipe not in DEFAULT_RECIPES:
            raise UserError(f"there is no recipe {recipe!r}; choose {' or '.join(sorted(DEFAULT_RECIPES))}")
        recipe = DEFAULT_RECIPES[recipe]
    given = {key: value for key, value in settings.items() if value is not None}
    known = [key for key in type(recipe).model_fields if key != "name"]
    if unknown := [key for key in given if key not in known]:
        raise UserError(f"recipe {recipe.name} has no setting {unknown[0]!r}; it has {', '.join(known)}")
    try:
        return recipe.model_validate(recipe.model_dump(exclude_unset=True) | given)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{problem['loc'][0]}={problem['input']}: {problem['msg'].lower()}") from None
