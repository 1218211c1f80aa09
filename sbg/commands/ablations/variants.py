"""The variants in each ablation table. The numbered tables are those of the paper."""

from typing import Literal

from sbg.train_bgan import BalancedRecipe, PaperRecipe, Recipe

Variant = Recipe | Literal["none", "reweight", "joint", "gradual"]
"""A recipe to train from the cache, a baseline, or one of Table 12's two modes of training."""

TABLES: dict[str, dict[str, Variant]] = {
    "7": {"entire": PaperRecipe(region="image"), "union": PaperRecipe()},
    "8": {
        "neither": "none",
        "global bias": PaperRecipe(region="none"),
        "union feature": PaperRecipe(global_bias=False),
        "both": PaperRecipe(),
    },
    "11": {f"alpha {alpha}": PaperRecipe(alpha=alpha) for alpha in (0.05, 0.075, 0.1)},
    "12": {"integrally": "joint", "gradually": "gradual"},
    "13": {
        "fully connected, no critic": PaperRecipe(critic=False),
        "sliding, no critic": PaperRecipe(critic=False, sliding=True),
        "fully connected BGAN": PaperRecipe(),
        "sliding BGAN": PaperRecipe(sliding=True),
    },
    "14": {
        name: PaperRecipe(encoder_layers=layers)
        for layers, name in enumerate(["linear", "one transformer layer", "two transformer layers"])
    },
    "15": {
        f"G {generator}, D {critic}": PaperRecipe(generator_layers=generator, critic_layers=critic)
        for generator, critic in [(5, 2), (5, 4), (4, 3), (6, 3), (5, 3)]
    },
    "16": {f"epsilon {margin:g}": PaperRecipe(margin=margin) for margin in (1e-3, 1e-4, 1e-5)},
    "readings": {
        "as built": PaperRecipe(),
        "no cross-entropy": PaperRecipe(alpha=0),
        "G starts at zero": PaperRecipe(start="zero"),
        "batches of 16 images": PaperRecipe(foreground_share="images"),
        "foreground only": PaperRecipe(foreground_share=1.0),
        **{f"critic clipped at {clip}": PaperRecipe(critic_clip=clip) for clip in (0.01, 0.022)},
        "conditional critic": PaperRecipe(conditional_critic=True),
        "trained feature map": PaperRecipe(train_encoder=True),
        "summed inputs": PaperRecipe(summed_inputs=True),
        "separate inputs": PaperRecipe(separate_inputs=True),
        "two generator steps": PaperRecipe(generator_steps=2),
        "before the frequency term": PaperRecipe(before_frequency=True),
    },
    "balanced": {
        "starting point": "reweight",
        "as built": BalancedRecipe(),
        "no critic": BalancedRecipe(critic=False),
        "conditional critic": BalancedRecipe(conditional_critic=True),
        "no shared weights": BalancedRecipe(shared_weights=False),
        "no union feature": BalancedRecipe(region="none"),
        "no labels or boxes": BalancedRecipe(layout=False),
        "no image weights": BalancedRecipe(image_weights=False),
        "no calibration": BalancedRecipe(calibrate=False),
    },
}
