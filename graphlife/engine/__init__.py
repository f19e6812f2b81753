"""What the engine adapters in this wheel share. It ships with them, and is private to them."""

from graphlife.adapters.dispatch import Dispatch, base_of
from graphlife.adapters.engine import Engine, is_nvidia
from graphlife.adapters.labels import label, naming
from graphlife.adapters.natives import Natives
from graphlife.adapters.seams import Hook, Seam, Survey, survey
from graphlife.adapters.settings import Settings

__all__ = [
    "Dispatch",
    "Engine",
    "Hook",
    "Natives",
    "Seam",
    "Settings",
    "Survey",
    "base_of",
    "is_nvidia",
    "label",
    "naming",
    "survey",
]
