"""The context stages: each object seen in the light of the others in its image."""
