"""What the engine adapters in this wheel share. It ships with them, and is private to them."""

from graphlife.engine.dispatch import Dispatch, base_of
from graphlife.engine.engine import Engine, is_nvidia
from graphlife.engine.labels import label, naming
from graphlife.engine.natives import Natives
from graphlife.engine.seams import Hook, Seam, Survey, survey
from graphlife.engine.settings import Settings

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
