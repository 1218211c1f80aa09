"""The paper's ablation tables, and those of recipe `balanced`, over several seeds."""

from sbg.ablate.stage import ablate

__all__ = ["ablate"]
