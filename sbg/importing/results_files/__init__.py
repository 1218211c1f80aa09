"""Reading the results files that relation models save with `torch.save`."""
