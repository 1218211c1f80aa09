"""Data sets: a reader for each annotation format, and the `Scene` objects that all readers return."""

from sbg.datasets import synthetic
from sbg.datasets.dictionary import read_dictionary
from sbg.datasets.images import check_images, read_image
from sbg.datasets.load import load_dataset
from sbg.datasets.scene import SPLITS, Dataset, Scene, fingerprint, image_digests

__all__ = [
    "SPLITS",
    "Dataset",
    "Scene",
    "check_images",
    "fingerprint",
    "image_digests",
    "load_dataset",
    "read_dictionary",
    "read_image",
    "synthetic",
]
