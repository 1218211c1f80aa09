"""The paper's ablation tables, and those of recipe `balanced`, over several seeds."""

from sbg.commands.ablations.stage import ablate

__all__ = ["ablate"]
