"""What the engine adapters in this wheel share. It ships with them, and is private to them."""

from graphlife.adapters.engine import Engine
from graphlife.adapters.seams import Seam, Survey, survey
from graphlife.adapters.settings import Settings

__all__ = ["Engine", "Seam", "Settings", "Survey", "survey"]
