"""Loading a pretrained detector of the transformers library, which is downloaded once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from sbg.core.console import note
from sbg.core.errors import UserError

Model = TypeVar("Model")


def load_or_download(name: str, load: Callable[[bool], Model]) -> Model:
    """Load the detector `name` from local files. If they are missing, tell the user and then download it.

    Args:
        name: A name on the Hugging Face hub, or a folder.
        load: A function that loads the model. Its argument is transformers' `local_files_only`.
    """
    try:
        with _quiet():
            try:
                # Local files come first, because asking the hub is slow: minutes on a bad network.
                return load(True)
            except OSError:
                if Path(name).is_dir():
                    raise
        _require_on_hub(name)
        note(f"Downloading {name} from the Hugging Face hub (only the first time).")
        with _quiet():
            return load(False)
    except UserError:
        raise
    except Exception as error:  # A damaged file fails in any of several libraries, each in its own way.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"detector {name} could not be loaded: {cause}") from None


def _require_on_hub(name: str) -> None:
    """Refuse a missing network or model after one request, instead of after the retries for every file."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=20)
    except HfHubHTTPError as error:
        raise UserError(
            f"detector {name}: there is no such folder, "
            f"and the Hugging Face hub answers this name with HTTP error {error.response.status_code}; "
            "check the name, and set HF_TOKEN if the model is private or gated"
        ) from None
    except Exception:  # The HTTP client and its errors differ between versions of huggingface_hub.
        raise UserError(
            f"detector {name} is not downloaded yet, and the Hugging Face hub cannot be reached; "
            "connect to the internet for the first run, or name a folder that holds the model"
        ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' progress bars and load reports, which warn of spare keys in good checkpoints."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
