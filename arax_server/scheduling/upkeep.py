"""What is done when there is time: saving results out of helpers, and giving memory and helpers back."""

import math

from arax_server.scheduling.model import Client, Executor, Site
from arax_server.scheduling.scheduler import Scheduler

_WRITE_BACK_AFTER_SECONDS = 0.01
_TRIM_AFTER_SECONDS = 0.4
_HELPER_TURN_SECONDS = 0.05
_STALL_SECONDS = 0.02


class Upkeep:
    """`due` is infinite when nothing is owed, so that an idle server sets no timer."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.due = math.inf
        self._scheduler = scheduler
        self._to_trim: dict[Client, float] = {}
        self._to_save: set[Site] = set()
        self._to_review: dict[Executor, tuple[float, int]] = {}  # when, and its hand-overs so far

    def freed(self, client: Client, now: float) -> None:
        """Homes stay warm while a client keeps freeing and reusing them."""
        self._to_trim[client] = now + _TRIM_AFTER_SECONDS
        self.due = min(self.due, now + _TRIM_AFTER_SECONDS)

    def worked(self, site: Site, now: float) -> None:
        """A client's own code may crash its helper, which should then hold nothing of value."""
        site.idle_since = now
        if site.owner and site not in self._to_save:
            self._to_save.add(site)
            self.due = min(self.due, now + _WRITE_BACK_AFTER_SECONDS)

    def helper_wanted(self, now: float) -> None:
        self.due = min(self.due, now + _WRITE_BACK_AFTER_SECONDS)

    def contended(self, executor: Executor, now: float) -> None:
        """A task may run far longer than expected. The queues that wait for its lane then look around."""
        if executor not in self._to_review:
            time = now + max(executor.stalled, _STALL_SECONDS)
            self._to_review[executor] = time, executor.handovers
            self.due = min(self.due, time)

    def run(self, now: float) -> None:
        sites, placement = self._scheduler.sites, self._scheduler.placement
        due = [math.inf]
        for client, time in list(self._to_trim.items()):
            if time > now:
                due.append(time)
                continue
            del self._to_trim[client]
            if not client.gone:
                placement.trim(client)
        for executor, (time, handovers) in list(self._to_review.items()):
            if time > now:
                due.append(time)
                continue
            del self._to_review[executor]
            if executor.line and executor.handovers == handovers:
                executor.stalled += max(executor.stalled, _STALL_SECONDS)
                self._scheduler.disband_lines(executor)
        for site in list(self._to_save):
            if not site.jobs and site.idle_since + _WRITE_BACK_AFTER_SECONDS > now:
                due.append(site.idle_since + _WRITE_BACK_AFTER_SECONDS)
                continue
            self._to_save.remove(site)  # a busy one comes back when its job ends
            if not site.jobs and not site.closing:
                placement.write_back(site)
        for queue in [queue for queue in sites.wanting_helper if not queue.pending]:
            del sites.wanting_helper[queue]
        if sites.wanting_helper:
            sites.make_room_for_helpers(lambda site: not placement.only_at(site))
            due.append(now + _HELPER_TURN_SECONDS)
        self.due = min(due)
