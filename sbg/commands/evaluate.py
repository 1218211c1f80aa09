"""`sbg eval`."""

from functools import partial
from pathlib import Path

import click

from sbg.commands.options import (
    FILE,
    FOLDER,
    Methods,
    cache_option,
    command_line,
    config_option,
    method_options,
    optional_settings,
    show_device,
    tensorboard_option,
)


@click.command("eval")
@config_option
@cache_option
@click.option("--split", default="test", show_default=True, help="The split to score.")
@click.option(
    "--out",
    type=FOLDER,
    help="The folder for the results. The rows of earlier runs in it are kept, "
    "and the results of another model or test split are never replaced.  [default: "
    "results for test, otherwise results/SPLIT]",
)
@method_options(
    "Fit and score a correction of your own, or the published method Inf. "
    "Its row stays in later tables. May be repeated."
)
@click.option(
    "--save-fit",
    type=FILE,
    help="Keep the fit of --method in this file, so that --load-fit can use it later.",
)
@click.option(
    "--fresh",
    is_flag=True,
    help="Delete the rows of earlier runs, and score the baselines and the generators again.",
)
@click.option(
    "--strength",
    "strengths",
    type=float,
    multiple=True,
    help="Add a row NAME@X for each generator, at strength X and without training it again. "
    "Below 1 it favours R, and above 1 it favours mR. Choose X on val. May be repeated.",
)
@click.option(
    "--k",
    "ks",
    type=int,
    multiple=True,
    help="Also report every recall at this K, such as 1000. Methods are still tuned at 50 and 100. "
    "May be repeated.",
)
@click.option(
    "--dlfe-c",
    type=FILE,
    help="A JSON file with DLFE's label frequencies c: an object by predicate name, "
    "or a list with a number for each predicate and perhaps the background.  [default: "
    "the file of the earlier run, or else estimated on train]",
)
@click.option(
    "--groups",
    type=FILE,
    help="A JSON file with your own groups of predicates.  [default: head, body and tail, "
    "by their counts in train]",
)
@click.option(
    "--report/--no-report",
    default=True,
    show_default=True,
    help="Whether to write the figures and report.html. On a large split, "
    "their curves take longer than all the rest.",
)
@click.option(
    "--wmap/--no-wmap",
    default=None,
    help="Whether to add the wmAP and the weighted score of Open Images.  [default: "
    "only if the predicates are those of Open Images]",
)
@tensorboard_option
def command(
    config: Path | None,
    cache: str | None,
    split: str,
    out: Path | None,
    methods: Methods,
    save_fit: Path | None,
    fresh: bool,
    strengths: tuple[float, ...],
    ks: tuple[int, ...],
    dlfe_c: Path | None,
    groups: Path | None,
    report: bool,
    wmap: bool | None,
) -> None:
    """Stage 3: score the model, the baselines and every generator of a cache.

    It needs only the cache. It prints a table, and writes CSV files and a report.
    """
    from sbg.cache_schema import Cache
    from sbg.core.files import require_replaceable
    from sbg.corrections.saving import holds_fit
    from sbg.evaluate.grid import show_results
    from sbg.evaluate.results import split_folder
    from sbg.project.project import Project
    from sbg.project.scoring import evaluate_project

    settings = optional_settings(config, cache)
    out = out or split_folder(settings.results, split)
    if save_fit:
        methods.require_one_fit("--save-fit")
    show_device()
    corrections = methods.load()
    if save_fit:
        is_earlier_fit = partial(holds_fit, corrections[0].method, Cache(settings.cache).header)
        require_replaceable([save_fit], "give --save-fit another file", is_earlier_fit)
    try:
        results = evaluate_project(
            Project(settings),
            split,
            out,
            corrections,
            strengths=strengths,
            ks=ks,
            dlfe_frequencies=dlfe_c,
            groups=groups,
            report=report,
            wmap=wmap,
            keep_methods=not fresh,
            refit=fresh,
            command=command_line(),
        )
        show_results(results, f"The results are in {out}", with_groups=groups is not None)
    finally:  # A long fit is kept even if scoring fails or is stopped.
        if save_fit and corrections[0].is_fitted:
            corrections[0].save(save_fit)
