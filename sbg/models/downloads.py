"""Loading a pretrained model of the transformers library, which is downloaded once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from sbg.console import note
from sbg.errors import UserError

Model = TypeVar("Model")


def load_or_download(name: str, role: str, load: Callable[[bool], Model], notice: str = "") -> Model:
    """Load the model `name` from this machine. If it is not here, say so first and then download it.

    Args:
        name: on the Hugging Face hub, or a folder.
        role: what messages call the model, such as "detector".
        load: loads the model. Its argument is transformers' `local_files_only`.
        notice: a further sentence for the user before a download.
    """
    try:
        with _quiet():
            try:
                # Asking the hub about files that are here costs time, and minutes on a bad network.
                return load(True)
            except OSError:
                if Path(name).is_dir():
                    raise
        _require_on_hub(name, role)
        note(f"Downloading {name} from the Hugging Face hub, once. {notice}".strip())
        with _quiet():
            return load(False)
    except UserError:
        raise
    except Exception as error:  # A damaged file fails in any of several libraries, each in its own way.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"{role} {name} could not be loaded: {cause}") from None


def _require_on_hub(name: str, role: str) -> None:
    """One request, so that a missing network or model is told at once and not after every file's retries."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=20)
    except HfHubHTTPError as error:
        raise UserError(
            f"{role} {name}: no such folder, and the Hugging Face hub answers {error.response.status_code} "
            "for it; check the name, and set HF_TOKEN if the model is private or gated"
        ) from None
    except Exception:  # The HTTP client and its errors differ between versions of huggingface_hub.
        raise UserError(
            f"{role} {name} is not downloaded yet, and the Hugging Face hub cannot be reached; "
            "connect once, or name a folder that holds the model"
        ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Without transformers' load reports, which call sound checkpoints' spare keys unexpected."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
