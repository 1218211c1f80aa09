"""Algorithm 1 as the paper prints it: real convolutions, and each value computed wherever it is named."""

import copy
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from sbg import fitting_splits
from sbg.train_bgan.batches import TrainingPools, mixed_rows
from sbg.train_bgan.stage import new_generator


def untrained(cache, recipe):
    generator = new_generator(recipe, 0)
    return generator.initialise(cache.header, generator.read_tables(fitting_splits(cache)[0]))


def training_batches(generator, cache, draw):
    """Batches with the union features as they are stored, on the generator's device."""
    device, features = generator.counts.device, generator.feature_arrays
    train = replace(fitting_splits(cache)[0], features=features, device=device)
    return TrainingPools(generator, train, generator.encode).batches(draw)


def default_batches(generator, cache):
    return training_batches(generator, cache, partial(mixed_rows, foreground_share=0.25, iterations=4000))


def as_convolutions(stack):
    """The kernel-3 convolutions that a stack of linear layers stands for, on (rows, channels, 1)."""
    layers = []
    for layer in stack:
        if isinstance(layer, nn.Linear):
            convolution = nn.Conv1d(layer.in_features, layer.out_features, 3, padding=1).to(layer.weight)
            convolution.weight.data[:, :, 1] = layer.weight.data
            convolution.bias.data = layer.bias.data.clone()
            layers.append(convolution)
        else:
            layers.append(nn.LeakyReLU(0.2))
    return nn.Sequential(*layers)


class PlainAlgorithm:
    """Recipe `paper` at its default settings. It starts from the weights of a generator and a critic."""

    def __init__(self, generator, critic):
        self.feature_map = copy.deepcopy(generator.feature_map)
        self.centre, self.scale = generator.feature_moments
        self.global_bias = generator.network.global_bias
        self.generator = as_convolutions(generator.network.stack)
        self.critic = as_convolutions(critic.stack)
        self.generator_optimizer = torch.optim.RMSprop(self.generator.parameters(), 1e-4)
        self.critic_optimizer = torch.optim.RMSprop(self.critic.parameters(), 5e-4)
        self.schedules = [
            torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, generator.recipe.iterations, rate / 10)
            for optimizer, rate in [(self.generator_optimizer, 1e-4), (self.critic_optimizer, 5e-4)]
        ]

    def predict(self, logits, features):
        features = (features - self.centre) / self.scale * 2 / features.shape[1] ** 0.5
        inputs = torch.cat([features, self.global_bias.expand_as(logits) / 5, logits / 5], dim=1)
        return self.generator(inputs[:, :, None])[:, :, 0] + self.global_bias

    def verdict(self, bias):
        return self.critic(bias[:, :, None]).mean()

    def step(self, logits, features, labels):
        prior = self.feature_map((features - self.centre) / self.scale) + self.global_bias
        corrected = logits + prior
        rows = torch.arange(len(labels), device=labels.device)
        gaps = corrected.max(dim=1).values - corrected[rows, labels]
        constructed = prior.clone()
        constructed[rows, labels] += (gaps + 1e-4) * (corrected.argmax(dim=1) != labels)
        for _ in range(5):
            self.critic_optimizer.zero_grad()
            (self.verdict(self.predict(logits, features).detach()) - self.verdict(constructed)).backward()
            self.critic_optimizer.step()
            for parameter in self.critic.parameters():
                parameter.data.clamp_(-0.015, 0.015)
        self.generator_optimizer.zero_grad()
        bias = self.predict(logits, features)
        (0.075 * functional.cross_entropy(logits + bias, labels) - self.verdict(bias)).backward()
        self.generator_optimizer.step()
        for schedule in self.schedules:
            schedule.step()
