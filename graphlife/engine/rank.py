"""Puts together all that graphlife holds for one rank of an engine, from boot to shutdown."""

import logging

import torch

from graphlife.core import events
from graphlife.core.identity import global_rank
from graphlife.engine.aborter import NcclAborter
from graphlife.engine.boots import Boots
from graphlife.engine.by_size import BySize
from graphlife.engine.checks import GraphChecks
from graphlife.engine.communicators import EngineCommunicators
from graphlife.engine.dispatch import Dispatch
from graphlife.engine.features import CAPTURE, FeatureSet
from graphlife.engine.recapture import Recapture
from graphlife.engine.serving import Serving
from graphlife.engine.settings import EngineSettings
from graphlife.engine.shutdown import Shutdown
from graphlife.engine.sleep import Sleep
from graphlife.engine.updates import WeightUpdates
from graphlife.engine.votes import Votes


class RankState:
    """What an adapter's wrappers get as ``state``. Each adapter adds its own fields."""

    def __init__(
        self,
        settings: EngineSettings,
        features: FeatureSet,
        device: torch.device,
        communicators: EngineCommunicators,
    ) -> None:
        aborter = NcclAborter(communicators)
        self.features = features
        self.has_left_out_custom = False
        self.dispatch = Dispatch(settings, device, features)
        self.boots = Boots(device, settings.timeout, communicators, aborter)
        self.votes = Votes(device, settings.timeout, self.boots, aborter)
        self.sleep = Sleep(self.boots)
        self.recapture = recapture = Recapture(self.boots, self.votes)
        self.serving = Serving(settings.stall, device, lambda: recapture.has_dropped)
        self.by_size = BySize(settings.policy, device, features, self.boots, aborter, self.serving)
        self.checks = GraphChecks()
        self.updates = WeightUpdates(
            self.boots, self.votes, self.sleep, self.recapture, self.checks
        )
        self.shutdown = Shutdown(
            settings.timeout, self.boots, self.votes, self.dispatch, aborter, self.serving
        )

    def log_boot(self, logger: logging.Logger) -> None:
        """Log what the boot has and has not captured, and how many calls our kernels took."""
        if CAPTURE not in self.features.on:
            return
        graphs, calls = self.boots.count_graphs(), self.dispatch.count_calls()
        events.info("adapter.booted", graphs=graphs, calls=calls)
        held = ", ".join(f"{count} in {session}" for session, count in graphs.items())
        taken = ", ".join(f"{count} {kind}" for kind, count in calls.items())
        missing = ""
        for owner, late, failed in self.by_size.missing():
            missing += f"; {owner} captures {len(late)} of its sizes at first use" * bool(late)
            missing += f"; {owner} has skipped {', '.join(failed)}" * bool(failed)
        logger.log(
            logging.INFO if graphs and all(calls.values()) and not missing else logging.WARNING,
            "graphlife holds %s on rank %d%s%s",
            f"{graphs.total()} graphs ({held})" if graphs else "no graph",
            global_rank(),
            missing,
            f"; in the boot its kernels took {taken}" if calls else "",
        )
