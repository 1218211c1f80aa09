"""`sbg cache info` and `sbg cache verify`."""

from pathlib import Path

import click

from sbg.commands.options import cache_option, config_option, optional_settings


@click.group("cache")
def command() -> None:
    """Describe or check a cache."""


@command.command()
@cache_option
@config_option
def info(cache: str | None, config: Path | None) -> None:
    """Show the model, the splits, the sizes and the generators of a cache."""
    from sbg.cache_schema import Cache
    from sbg.cache_schema.inspection import describe_cache
    from sbg.core.console import say

    say("\n".join(describe_cache(Cache(optional_settings(config, cache).cache))))


@command.command()
@cache_option
@config_option
def verify(cache: str | None, config: Path | None) -> None:
    """Check every file of a cache, and list damaged files and unfinished splits."""
    from sbg.cache_schema import Cache
    from sbg.cache_schema.inspection import verify_cache
    from sbg.core.console import progress, say

    opened = Cache(optional_settings(config, cache).cache)
    problems = verify_cache(opened, lambda parts: progress(parts, "Verifying"))
    for problem in problems[:-1]:
        say(problem)
    if problems:
        raise click.ClickException(problems[-1])
    say(f"{opened.location} is whole")
