"""`Correction`, the base class of every debiasing method.

docs/guides/correction.md shows how to write one.
"""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self, SupportsFloat

import torch
import xxhash
from torch import Tensor, nn

from sbg.cache_schema import Header
from sbg.cache_schema.header import CLASSIFIER
from sbg.core.devices import pick_device, seeded
from sbg.core.digests import digest
from sbg.core.errors import UserError
from sbg.core.files import replacing
from sbg.core.training_log import log_scalars
from sbg.corrections import saving
from sbg.corrections.declared import (
    Setting,
    class_attributes,
    declared_paths,
    describe,
    given_arguments,
    named_files,
)
from sbg.corrections.given import as_cached, features_if_read, pairs_of
from sbg.corrections.splits import Split
from sbg.corrections.user_code import UserCode, digest_file, running_code_of
from sbg.metrics.scorer import Scorer, is_built_in
from sbg.pairs import Layout, Pairs


class Correction(Scorer):
    """A method that turns a frozen model's outputs into better predicate scores.

    A subclass must define `score(pairs)`, which returns (pairs, P) finite, non-negative scores. P is the
    number of predicates without the background, and column 0 belongs to predicate 1. The scores of a pair
    need not sum to one. Every other member has a default.

    Attributes:
        method: The name of the correction's row in tables. The default is the name of the class. The name of
            a built-in method is refused.
        seed: The seed of torch, numpy and `random` during `fit`. None stands for 0. Tables average instances
            that differ only in their seed.
        feature_arrays: The features that the correction reads, chosen from `union_features`,
            `object_features` and `image_features`. The default is an empty set.
        settings: The arguments of the class's `__init__`, apart from the seed, and the attributes of the
            class. They may be of any type. Tables average seeds only if their settings were equal before
            `fit`.
        depends_on: The files and folders that the correction reads, beside its code and the files that its
            settings name. Its row leaves the tables when one of them changes. A path is relative to the
            working folder or to the folder of the class's file.
        strength: A number that `score` reads, to trade R for mR without fitting again. It is None if the
            correction has no strength.
        curve_strengths: The strengths at which the figure of R against mR scores the correction. By default,
            there are none.
        tuning_strengths: The strengths that are tried on val. If there are any, tables get a further row
            `<method>@val`, which has the strength that is best on val.
        published_strength: The strength of the published method, for a correction whose `fit` chooses the
            strength. Tables get a further row with this strength.
        allows_negative_strength: Whether `with_strength` accepts a strength below 0.
        upper_bounds: (P,) factors, or None. If a pair's probabilities are multiplied by these factors, no
            score of the pair may exceed the largest product. The bounds can prove that a result is exact on a
            split that dropped pairs.
        remarks: Lines for the notes under the table. Append to this list in `fit`.
        header: The header of the cache that the correction was fitted on. `fit_on` sets it.
        history: The losses that `log` has recorded.
        lineage: The splits and images that the correction was fitted on. `fit_on` sets it.
        is_fitted: Whether the correction has been fitted.
        fit_seconds: How long `fit` took, if that is known.
    """

    strength: float | None = None
    depends_on: Sequence[str | Path] = ()
    curve_strengths: Sequence[float] = ()
    tuning_strengths: Sequence[float] = ()
    published_strength: float | None = None
    allows_negative_strength = False
    fit_seconds: float | None = None
    is_fitted = False
    _before_fit: dict[str, Setting | None]
    _fitted_code: Sequence[str] = ()
    _default_method: ClassVar[str | None] = None

    def __new__(cls, *arguments: Any, **named: Any) -> Self:
        self = super().__new__(cls)
        vars(self).update(_init_arguments=given_arguments(cls, arguments, named), _before_fit={})
        return self

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A subclass inherits an explicit `method`, but not one that defaulted to the parent's class name.
        if "method" not in vars(cls) and getattr(cls, "method", None) in (None, cls._default_method):
            cls.method = cls._default_method = cls.__name__
        if not is_built_in(cls):
            UserCode.of(cls)  # The files are read now, because they may be edited while this code is loaded.

    def build(self) -> None:
        """Create the correction's untrained `nn.Module` attributes from `header` and the settings.

        `load` calls this method and then fills in the saved weights. Your `fit` should call it too. A
        correction that keeps only tensors, arrays and plain values needs no `build`.
        """

    def fit(self, train: Split, val: Split | None) -> Any:
        """Learn from `train`, and tune on `val` if there is a val split.

        Override this method, and call it through `fit_on`, which first sets `header` and seeds the random
        numbers. The default does nothing.

        Args:
            train: The train split. Iterating over it yields `(pairs, labels)`, and can be repeated.
            val: The val split, or None if the cache has no usable val split.

        Returns:
            Any value. `fit_on` ignores it.
        """

    def fit_on(self, train: Split, val: Split | None = None) -> Self:
        """Fit the correction, and record which splits it read.

        This method sets `header`, seeds torch, numpy and `random` with `seed`, and calls `fit`. Inside `fit`,
        the splits give only the features that `feature_arrays` names. Afterwards, the correction's modules
        are in eval mode.

        Args:
            train: The train split, as `fitting_splits` returns it.
            val: The val split, or None if there is none.

        Returns:
            The correction itself.

        Raises:
            CannotFitError: If the cache lacks something that the correction needs. This is a `UserError`.
        """
        self.header, requested = train.header, self.requested_settings()
        train = replace(train, features=frozenset(self.feature_arrays), uses={})
        val = val and replace(val, features=train.features, uses=train.uses)
        named = {path: (path.stat().st_mtime_ns, digest_file(path)) for path in named_files(self)}
        inputs = {path: digest_file(path) for path in declared_paths(self)}
        with running_code_of(type(self)), seeded(self.seed or 0, pick_device()), torch.enable_grad():
            started = time.perf_counter()
            self.fit(train, val)
            self.fit_seconds = time.perf_counter() - started
        # A setting may name a file that `fit` writes, such as a checkpoint. Such a file is not an input.
        for path, (modified, contents) in named.items():
            if path.exists() and path.stat().st_mtime_ns == modified:
                inputs[path] = contents
        self.input_digests = inputs
        if not is_built_in(type(self)):
            self._fitted_code = sorted(UserCode.of(type(self)).files.values())
        fitted = self.used_settings()
        self._before_fit = {
            key: requested.get(key) for key in requested | fitted if requested.get(key) != fitted.get(key)
        }
        for network in self._networks():
            network.eval()
        # The correction keeps the projection, so that it can take a model's full features without the cache.
        for name, table in train.tables("projection").items():
            if self.feature_arrays and not hasattr(self, name):
                setattr(self, name, table)
        self.lineage, self.is_fitted = train.lineage(), True
        return self

    @contextmanager
    def scoring_context(self, first_image: str) -> Iterator[None]:
        """Give a user's `score` the same random numbers in every run."""
        seed = xxhash.xxh32_intdigest(first_image.encode(errors="replace"), self.seed or 0)
        with (
            running_code_of(type(self)),
            nullcontext() if is_built_in(type(self)) else seeded(seed, pick_device()),
        ):
            yield

    def count_parameters(self) -> int:
        """Return the number of weights in the correction's `nn.Module`s."""
        weights = {weight for network in self._networks() for weight in network.parameters()}
        return sum(weight.numel() for weight in weights)

    def _networks(self) -> list[nn.Module]:
        return [value for value in (self, *vars(self).values()) if isinstance(value, nn.Module)]

    @cached_property
    def header(self) -> Header:
        """The header of the cache that the correction was fitted on."""
        raise UserError(
            f"{self.method} has no `header` yet; "
            "call `fit_on(train, val)`, which sets `header` and then calls `fit`"
        )

    @cached_property
    def remarks(self) -> list[str]:
        """Lines that are printed as notes under the table."""
        return []

    def caveats(self) -> list[str]:
        """Return the remarks that limit a comparison with other methods.

        `sbg table` repeats them under every table.

        Returns:
            A list of lines. By default, it holds all of `remarks`.
        """
        return list(self.remarks)

    @cached_property
    def history(self) -> list[dict[str, float]]:
        """The points of the training figure. Each holds an `iteration` and the losses at that iteration."""
        return []

    @property
    def settings(self) -> dict[str, Any]:
        """The present values of the arguments of `__init__` and of the class's attributes."""
        if "settings" in vars(self):
            return vars(self)["settings"]
        settings = {name: getattr(self, name) for name in class_attributes(type(self), Correction)}
        for name, given in vars(self)["_init_arguments"].items():
            # The attribute of that name may hold a later value, or something else that was made from it.
            if name not in ("seed", "header"):
                present = getattr(self, name, None)
                settings[name] = present if type(present) is type(given) else given
        return settings

    @settings.setter
    def settings(self, settings: dict[str, Any]) -> None:
        vars(self)["settings"] = settings

    def used_settings(self) -> dict[str, Setting]:
        """Return `settings` and the strength as a row records them. Values that are None are left out."""
        settings = dict(self.settings) if isinstance(self.settings, Mapping) else {"settings": self.settings}
        settings["strength"] = self.strength
        return {name: describe(value) for name, value in settings.items() if value is not None}

    def requested_settings(self) -> dict[str, Setting]:
        """Return `used_settings`, with the earlier values of those settings that `fit` has changed."""
        settings = self.used_settings() | self._before_fit
        return {name: value for name, value in settings.items() if value is not None}

    @cached_property
    def input_digests(self) -> dict[Path, str]:
        """The digest of each file that `depends_on` or a setting names, taken before `fit`."""
        return {path: digest_file(path) for path in (*named_files(self), *declared_paths(self))}

    def code_digest(self) -> str | None:
        """Return a digest of the user's files that fitted and ran the correction, or None without any."""
        files = UserCode.of(type(self)).files
        return digest(sorted({*files.values(), *self._fitted_code})) if files else None

    def log(self, iteration: int, **losses: SupportsFloat) -> None:
        """Record losses in `history`, and in TensorBoard if logging is on.

        `sbg eval` draws the history in `training.svg`.

        Args:
            iteration: The training step at which the losses were measured.
            **losses: The value of each loss by its name, as a number or a tensor with one element.
        """
        self.history.append({"iteration": iteration} | {name: float(loss) for name, loss in losses.items()})
        log_scalars(f"{self.method}-seed{self.seed or 0}".replace("/", "-"), iteration, losses)

    def with_strength(self, strength: float) -> Self:
        """Return a copy of the correction with another strength, without fitting again.

        Args:
            strength: The new strength. A lower strength favours R, and a higher strength favours mR.

        Returns:
            A shallow copy, which shares its fitted weights with this correction.

        Raises:
            UserError: If `strength` is not finite, or if it is negative and `allows_negative_strength` is
                False.
        """
        if not (abs(strength) < torch.inf and (strength >= 0 or self.allows_negative_strength)):
            raise UserError(f"a strength of {strength} has no meaning; give a finite number, 0 or more")
        adjusted = copy.copy(self)
        before_fit = {name: value for name, value in self._before_fit.items() if name != "strength"}
        vars(adjusted).update(_memo_owner=self.memo_owner, _before_fit=before_fit)
        adjusted.strength = strength
        return adjusted

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        """Correct the pairs of one image or of a batch, by calling `score_image`.

        If the correction is an `nn.Module` that defines `forward`, the call goes to `forward` instead.

        Args:
            *arguments: The positional arguments of `score_image`, which are `logits` and `features`.
            **named: The keyword arguments of `score_image`, such as `pairs`, `boxes`, `labels` and `size`.

        Returns:
            The (n, P) scores that `score_image` returns, or the result of `forward`.

        Raises:
            UserError: If `score_image` refuses the arguments.
        """
        if isinstance(self, nn.Module) and type(self).forward is not nn.Module.forward:
            return nn.Module.__call__(self, *arguments, **named)
        return self.score_image(*arguments, **named)

    def _layout(self, pairs: Pairs) -> Layout:
        if pairs.layout is None:
            raise UserError(
                f"{self.method} also reads the labels and boxes of the objects; "
                "pass the arguments `pairs`, `boxes`, `labels` and `size`"
            )
        return pairs.layout

    def score_image(
        self,
        logits: Tensor,
        features: Tensor | None = None,
        *,
        pairs: Tensor | None = None,
        boxes: Tensor | None = None,
        labels: Tensor | None = None,
        size: Sequence[Any] | Tensor | None = None,
        images: Tensor | None = None,
        object_features: Tensor | None = None,
        image_features: Tensor | None = None,
    ) -> Tensor:
        """Correct the n pairs of one image or of a batch, inside your model's inference loop.

        The arguments have the same meaning as in `CacheWriter.add`. A correction that reads `Pairs.layout`,
        as recipe `balanced` does, needs all of `pairs`, `boxes`, `labels` and `size`.

        For a batch, concatenate the objects and the pairs of all images, let `pairs` index the concatenated
        objects, and give `images`. The result equals that of the images one by one.

        Args:
            logits: (n, P + 1) predicate logits, or (n, P) if the model has no background column.
            features: (n, width) union features at the model's full width, before the cache's projection.
            pairs: (n, 2) subject and object of each pair, as indices into `boxes`.
            boxes: (N, 4) boxes of the model's objects, as x1, y1, x2, y2 in pixels.
            labels: (N,) classes of the model's objects.
            size: The width and height of the image, or (images, 2) for a batch.
            images: (N,) the image of each object in a batch, counted from 0.
            object_features: (N, width) features of the objects, as the cache holds them.
            image_features: (width,) feature of the whole image as the cache holds it, or (images, width).

        Returns:
            (n, P) float32 scores on the device of `logits`, to use in place of the predicate probabilities.
                Column 0 belongs to predicate 1.

        Raises:
            UserError: If the correction has not been fitted, if an argument has a wrong shape or index, if
                the boxes plainly do not fit `size`, or if features that the correction reads are missing.
                Compiled and exported graphs do not check the boxes and the indices.
        """
        if self.header is None:
            raise UserError(f"{self.method} is not fitted; call `fit_on(*sbg.fitting_splits(cache))` first")
        device = self._scoring_device(logits)
        given = pairs_of(self.header, logits.float().to(device), pairs, boxes, labels, size, images)
        is_autocast = not logits.is_meta and torch.is_autocast_enabled(device.type)
        with torch.autocast(device.type, enabled=False) if is_autocast else nullcontext():
            if (features := features_if_read(self, "union_features", features, device)) is not None:
                given.features = self.project_union_features(features)
                if features.shape[0] != logits.shape[0]:
                    raise UserError("give one row of union features for each row of the logits")
            if (features := features_if_read(self, "image_features", image_features, device)) is not None:
                given.image_features = torch.atleast_2d(as_cached(features))
            if (features := features_if_read(self, "object_features", object_features, device)) is not None:
                given.object_features = as_cached(features)
            return torch.as_tensor(self.score(given)).to(logits.device)

    def project_union_features(self, features: Tensor) -> Tensor:
        """Convert a model's full (pairs, width) union features to exactly what the cache would store."""
        mean, matrix = getattr(self, "projection_mean", None), getattr(self, "projection_matrix", None)
        width = self.header.feature_width if matrix is None else len(matrix)
        if features.ndim != 2 or features.shape[1] != width:
            raise UserError(
                f"the union features have shape {tuple(features.shape)}; "
                f"give features of shape (pairs, {width})"
            )
        if mean is not None and matrix is not None:
            features = (features.float() - mean.to(features.device)) @ matrix.to(features.device)
        # A classifier's generator was trained on features that no cache had rounded.
        return features.float() if self.header.model == CLASSIFIER else as_cached(features)

    def _scoring_device(self, logits: Tensor) -> torch.device:
        """Return the device on which `score` expects its pairs, which for a user's class is that of `fit`."""
        return logits.device if is_built_in(type(self)) else pick_device()

    def save(self, path: str | Path) -> None:
        """Write the fitted correction to a safetensors file, which holds no code.

        Modules, tensors, arrays and plain Python values are saved.

        Args:
            path: The file to write. An existing file is replaced only if it is an unchanged fit of the same
                row and model.

        Raises:
            UserError: If an attribute is of any other kind, such as a list of tensors, or if an attribute is
                an `nn.Module` and the class does not define `build`. Also if `path` must not be replaced.
        """
        data = self.to_bytes()
        self.from_bytes(data, str(path))  # This refuses a correction that could not be loaded again.
        with replacing(Path(path), partial(saving.holds_fit, self.method, self.header)) as scratch:
            scratch.write_bytes(data)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load a correction of this class from a file that `save` wrote.

        Args:
            path: The safetensors file.

        Returns:
            The correction as it was saved, with its modules in eval mode.

        Raises:
            UserError: If the file was saved by another class.
            CacheError: If the file is damaged, or does not hold a correction.
        """
        return cls.from_bytes(Path(path).read_bytes(), str(path))

    def to_bytes(self) -> bytes:
        """Return the contents of the file that `save` writes."""
        return saving.encode(self, *self._state())

    @classmethod
    def from_bytes(cls, data: bytes, origin: str) -> Self:
        """Load a correction from the result of `to_bytes`. Error messages call the file `origin`."""
        with running_code_of(cls):
            return saving.decode(cls, data, origin)

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        return saving.state_of(self)

    @classmethod
    def _from_state(cls, tensors: dict[str, Tensor], fields: dict[str, Any]) -> Self | None:
        return saving.from_state(cls, tensors, fields)
