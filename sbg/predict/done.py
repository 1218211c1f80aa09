"""Which images of an output folder are done, so that a second run over a large folder skips them.

The folder has a list of digests. Each digest stands for one written file together with all that it was made
from. So a file counts as done only while the file, its image, the model and the options are all unchanged.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sbg
from sbg.core.weight_files import digest
from sbg.datasets.image_files import file_digest
from sbg.predict.predictor import Predictor
from sbg.train_bgan import Generator

LIST_NAME = ".sbg-done"


class DoneFiles:
    """The files in the folder `out` that `predictor` has made with `options`, which may be any JSON."""

    def __init__(self, out: Path, predictor: Predictor, options: Any) -> None:
        self._path = out / LIST_NAME
        self._digests = set(self._path.read_bytes().split()) if self._path.is_file() else set()
        generator, detector = predictor.generator, predictor.detector
        # The user's own code may depend on anything, so its graphs never count as done.
        self._has_user_code = generator is not None and not isinstance(generator, Generator)
        description = [
            sbg.__version__,
            options,
            [predictor.model.name, predictor.model.fingerprint, predictor.takes_labels],
            detector and [detector.name, detector.fingerprint, detector.labels, dict(detector.synonyms)],
            predictor.rules.model_dump(),
        ]
        weights = {}
        if isinstance(generator, Generator):
            description.append([generator.method, generator.strength, generator.recipe.model_dump()])
            weights = generator.state_dict()
        self._settings = digest(description, weights)

    def are_done(self, files: Iterable[Path], inputs: Any) -> bool:
        """Return whether all `files` were made from `inputs`, which is JSON that describes one image."""
        return not self._has_user_code and all(self._digest(file, inputs) in self._digests for file in files)

    def add(self, files: Iterable[Path], inputs: Any) -> None:
        if not self._has_user_code:
            with self._path.open("ab") as listing:
                listing.write(b"".join(self._digest(file, inputs) + b"\n" for file in files))

    def _digest(self, file: Path, inputs: Any) -> bytes:
        return digest([self._settings, inputs, file.name, file_digest(file)], {}).encode()
