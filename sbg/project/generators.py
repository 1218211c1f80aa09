"""A project's generators: training those that `[bgan]` asks for, and checking them against `[bgan]`."""

from collections.abc import Mapping, Sequence
from typing import Any

from sbg.cache_schema import Cache, Lineage
from sbg.core.console import say
from sbg.core.errors import UserError
from sbg.settings import BganSettings, Settings
from sbg.train_bgan import Generator, Recipe, stage
from sbg.train_bgan.recipes import resolve_recipe
from sbg.train_bgan.saved import requested_recipe
from sbg.train_bgan.stage import describe_training, new_generator


def configured_recipe(section: BganSettings, name: str | None = None) -> Recipe:
    """Return the recipe called `name`, with the entries of `section` that apply to it.

    Without `name`, the recipe is the one that `section` names. Wrong entries are refused in either case.
    """
    try:
        section_recipe = resolve_recipe(section.recipe_name, section.model_extra or {})
        new_generator(section_recipe, 0, section.name)
    except UserError as error:
        raise UserError(f"[bgan]: {error}") from None
    return resolve_recipe(name or section_recipe.name, _entries(section, name or section_recipe.name))


def train_generators(
    cache: Cache,
    section: BganSettings,
    recipe: str | None = None,
    name: str | None = None,
    seeds: Sequence[int] = (),
    options: Mapping[str, Any] = {},
) -> None:
    """Train and save the generators of `sbg train-bgan`. `section` supplies what the arguments omit."""
    chosen = resolve_recipe(configured_recipe(section, recipe), options)
    if name is None and chosen.name == section.recipe_name:
        name = section.name
    for seed in dict.fromkeys(seeds or section.seeds):
        train_and_save(cache, section, chosen, seed, name)


def train_and_save(cache: Cache, section: BganSettings, recipe: Recipe, seed: int, name: str | None) -> None:
    configured = _entries(section, recipe.name) | {"recipe": section.recipe_name}
    say(describe_training(cache, stage.train_and_save(cache, recipe, seed, name, configured)))


def _entries(section: BganSettings, recipe: str) -> dict[str, Any]:
    """Return the entries of `section` that `recipe` has a setting for.

    No entry applies if the section names another recipe.
    """
    if section.recipe not in (None, recipe):
        return {}
    known = type(resolve_recipe(recipe)).model_fields
    return {key: value for key, value in (section.model_extra or {}).items() if key in known}


def _section_applies(generator: Generator, section: BganSettings) -> bool:
    """Return whether `section` applies to `generator`.

    A section with neither a `recipe` nor a `name` applies to the generators of both recipes, under their
    default names.
    """
    is_general = not (section.recipe or section.name)
    return generator.method in (section.method, is_general and type(generator).method)


def wanted_recipe(generator: Generator, section: BganSettings) -> Recipe:
    """Return the recipe that was requested for `generator`, with the later edits of `section` applied.

    A generator to which `section` does not apply keeps its settings.
    """
    lineage, name = generator.lineage or Lineage(), generator.recipe.name
    if not _section_applies(generator, section):
        return requested_recipe(generator)
    requested = {key: value for key, value in lineage.settings.items() if key != "name"}
    configured, recorded, current = (
        configured_recipe(section),
        dict(lineage.overridden),
        _entries(section, name),
    )
    if generator.method == section.method and configured.name not in (name, recorded.get("recipe")):
        return configured
    recorded.pop("recipe", None)
    return resolve_recipe(
        name,
        requested
        | {key: current.get(key) for key in recorded | current if recorded.get(key) != current.get(key)},
    )


def edited_entry(generator: Generator, settings: Settings) -> str | None:
    """Describe an entry of `[bgan]` that has changed since `generator` was trained, or return None."""
    if (
        "cache" in settings.overridden
        or settings.path is None
        or not _section_applies(generator, settings.bgan)
    ):
        return None
    section, used = settings.bgan, generator.recipe.model_dump()
    wanted = wanted_recipe(generator, section).sized_for(int(generator.counts.sum())).model_dump()
    if not generator.header.feature_width:
        wanted["region"] = "none"
    # Only entries that the section has or once had are compared, since the defaults differ between releases.
    entries = _entries(section, used["name"]) | (generator.lineage or Lineage()).overridden
    for key in ("name", *(key for key in used if key in entries)):
        if wanted.get(key) != used[key]:
            entry = "recipe" if key == "name" else key
            return f"bgan.{entry} in {settings.path.name} changed from {used[key]} to {wanted[key]}"
    return None
