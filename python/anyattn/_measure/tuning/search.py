"""Finds a call's fastest tilings and precisions, and whether torch's attention is faster still."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from anyattn._measure.cases import Attention
from anyattn._measure.measure import Measurement
from anyattn._measure.peers import TORCH_DEFAULT, peer_attention
from anyattn._measure.tuning.trials import USUAL, Offer, Tilings, on_trial

Race = Callable[[Mapping[str, Attention], bool], dict[str, Measurement]]
"""Checks candidates against float64 and times them in turns, with their backward if the flag is set."""

# Times move by about 2% between runs, so a smaller gain changes nothing.
_MARGIN = 1.03
# Each candidate holds its results and its workspace until its heat ends.
_HEAT = 4


@dataclass
class Winner:
    """One precision and pass of a call. A time is infinite unless the results were right."""

    offer: Offer
    tilings: Tilings
    seconds: float
    usual_seconds: float
    torch_seconds: float
    pays: bool = True
    """Whether it is faster than every higher precision."""

    @property
    def loses_to_torch(self) -> bool:
        return self.torch_seconds * _MARGIN < self.seconds


@dataclass
class Search:
    """Tunes one call."""

    race: Race
    winners: list[Winner] = field(default_factory=list)
    faults: dict[str, Measurement] = field(default_factory=dict)
    """Our candidates that failed or were wrong."""

    def run(self, offers: Sequence[Offer]) -> None:
        """Takes the call's offers, highest precision first."""
        with on_trial():
            for backward in (False, True):
                if same_pass := [offer for offer in offers if offer.job.backward == backward]:
                    self._run_final({offer: self._run_heats(offer) for offer in same_pass})
        # A backward must take its forward's precision, so the planner asks only a call without one whether 8 bits pay.
        slower = {winner.offer.job.precision for winner in self.winners if not winner.pays}
        for winner in self.winners:
            winner.pays = winner.offer.job.precision not in slower

    def _run_heats(self, offer: Offer) -> Tilings:
        """The fastest so far meets a few others at a time. A backward tries the forward's winner last."""
        numbers = range(1, offer.last[offer.job.backward] + 1)
        others = (Tilings(0, number) if offer.job.backward else Tilings(number) for number in numbers)
        best = USUAL
        while heat := list(itertools.islice(others, _HEAT)):
            best = self._fastest(offer, [best, *heat])
        for winner in self.winners:
            if winner.offer.job.precision == offer.job.precision and winner.tilings.forward:
                best = self._fastest(offer, [best, best._replace(forward=winner.tilings.forward)])
        return best

    def _fastest(self, offer: Offer, heat: Sequence[Tilings]) -> Tilings:
        seconds = self._time([(offer, tilings) for tilings in heat])
        return min(heat, key=lambda tilings: seconds[_name(offer, tilings)])

    def _run_final(self, best: Mapping[Offer, Tilings]) -> None:
        """Timing the heats' winners anew keeps their luck out of what is stored."""
        entries = [(offer, tilings) for offer in best for tilings in (USUAL, best[offer])]
        seconds = self._time(entries, {TORCH_DEFAULT: peer_attention(TORCH_DEFAULT)})
        fastest = math.inf
        for offer, tilings in best.items():
            usual = seconds[_name(offer, USUAL)]
            chosen = tilings if seconds[_name(offer, tilings)] * _MARGIN < usual else USUAL
            ours = seconds[_name(offer, chosen)]
            pays = ours * (1 if offer.job.backward else _MARGIN) < fastest
            self.winners.append(Winner(offer, chosen, ours, usual, seconds[TORCH_DEFAULT], pays))
            fastest = min(fastest, ours)

    def _time(
        self, entries: Sequence[tuple[Offer, Tilings]], peers: Mapping[str, Attention] | None = None
    ) -> dict[str, float]:
        ours = {_name(offer, tilings): offer.attention(tilings) for offer, tilings in entries}
        found = self.race({**ours, **(peers or {})}, entries[0][0].job.backward)
        self.faults |= {name: found[name] for name in ours if found[name].status in ("wrong", "fails")}
        return {name: it.seconds if it.status == "ok" and it.seconds else math.inf for name, it in found.items()}


def _name(offer: Offer, tilings: Tilings) -> str:
    backward = f" and backward tiling {tilings.backward}" * offer.job.backward
    return f"{offer.job.precision} with forward tiling {tilings.forward}{backward}"
