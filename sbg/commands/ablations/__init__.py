"""The paper's ablation tables, and those of recipe `balanced`, over several seeds."""
