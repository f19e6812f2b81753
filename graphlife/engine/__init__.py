"""What the engine adapters in this wheel share. It ships with them, and is private to them."""

from graphlife.engine.boots import Engine, is_nvidia
from graphlife.engine.communicators import Natives
from graphlife.engine.dispatch import Dispatch, base_of
from graphlife.engine.graphs import label, naming
from graphlife.engine.hook_points import Hook, Seam, Survey, survey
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
