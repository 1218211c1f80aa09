"""One iteration of the paper's Algorithm 1."""

import math

import torch
from torch import Tensor

from sbg.train_bgan.generator import Generator, Rows
from sbg.train_bgan.networks import pointwise_stack, rmsprop

LOSS_NAMES = ("critic_loss", "supervised_loss")
_FINAL_RATE = 0.1


class Trainer:
    """A generator, its critic and their optimisers.

    A batch has the generator's `training_rows` and `shares`: (rows,) weights that sum to 1, and are 0 on
    padding. No step waits for the device or branches on data, so a CUDA graph can replay it.
    """

    def __init__(self, generator: Generator, device: torch.device) -> None:
        self.generator, self.recipe = generator.to(device), generator.recipe
        self.critic = pointwise_stack(len(generator.columns), 1, self.recipe.critic_layers).to(device)
        self._critic_parameters = tuple(self.critic.parameters())
        self._rates = (self.recipe.generator_rate, self.recipe.critic_rate)
        # A graph holds the address of a rate, not its value.
        rates = [torch.tensor(rate, device=device) if device.type == "cuda" else rate for rate in self._rates]
        self._generator_optimizer = generator.make_optimizer(rates[0])
        self._critic_optimizer = rmsprop(self._critic_parameters, rates[1])

    def set_rates(self, iteration: int) -> None:
        """Cosine decay to a tenth over the recipe's iterations."""
        progress = min(1.0, iteration / self.recipe.iterations)
        factor = _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2
        for optimizer, rate in zip(
            (self._generator_optimizer, self._critic_optimizer), self._rates, strict=True
        ):
            (group,) = optimizer.param_groups
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor

    def step(self, batch: Rows) -> Tensor:
        """Train on one batch, and return the losses of `LOSS_NAMES`."""
        shares = batch["shares"]
        bias, targets, losses = self.generator.play(batch)
        # The generator stands still while the critic learns, so one forward pass serves all of these steps.
        critic_loss = (
            self._train_critic(bias.detach(), targets, shares) if self.recipe.critic else shares.new_zeros(())
        )
        for step in range(self.recipe.generator_steps):
            if step:
                bias, _, losses = self.generator.play(batch)
            verdicts = self.critic(bias).squeeze(1) if self.recipe.critic else 0
            self._generator_optimizer.zero_grad()
            (shares @ (losses - verdicts)).backward(
                inputs=self._generator_optimizer.param_groups[0]["params"]
            )
            self._generator_optimizer.step()
        return torch.stack([critic_loss, shares @ losses.detach()])

    def _train_critic(self, predicted: Tensor, constructed: Tensor, shares: Tensor) -> Tensor:
        biases, signs = torch.cat([predicted, constructed]), torch.cat([shares, -shares])
        for _ in range(self.recipe.critic_steps):
            loss = signs @ self.critic(biases).squeeze(1)
            self._critic_optimizer.zero_grad()
            loss.backward()
            self._critic_optimizer.step()
            with torch.no_grad():
                torch._foreach_clamp_min_(self._critic_parameters, -self.recipe.critic_clip)
                torch._foreach_clamp_max_(self._critic_parameters, self.recipe.critic_clip)
        return loss.detach()
