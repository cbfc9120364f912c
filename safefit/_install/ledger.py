"""A running account of the calls that came through upstream's names. It does not grow with their number."""

import collections
import re
from dataclasses import dataclass, field

from safefit._core.memory.sizes import format_bytes
from safefit._core.serving import Call

_MOST_REASONS = 5


@dataclass
class Tally:
    """What the calls of one name came to.

    Attributes:
        served: How many safefit carried out. `unserved` went to upstream, and `failed` raised.
        peaks: The most bytes that one call held, by device.
        reasons: How often each fallback came, and each reason for going to upstream.
    """

    served: int = 0
    unserved: int = 0
    failed: int = 0
    seconds: float = 0.0
    peaks: dict[str, int] = field(default_factory=dict)
    reasons: collections.Counter[str] = field(default_factory=collections.Counter)

    def add(self, call: Call, seconds: float, failure: str | None) -> None:
        self.seconds += seconds
        reasons = []
        if (report := call.report) is not None:
            self.peaks[report.device] = max(report.peak_bytes, self.peaks.get(report.device, 0))
            reasons = [f"fell back: {each}" for each in report.fallbacks]
        if failure is not None:
            self.failed, reasons = self.failed + 1, [f"raised {failure}"]
        elif call.unserved is not None:
            self.unserved, reasons = self.unserved + 1, [f"went to upstream: {call.unserved}"]
        else:
            self.served += 1
        for reason in reasons:
            # One cause comes with other sizes in each round of a campaign. The first wording stands for all.
            known = next((each for each in self.reasons if _without_numbers(each) == _without_numbers(reason)), None)
            self.reasons[known or (reason if len(self.reasons) < _MOST_REASONS else "had other causes")] += 1

    def lines(self, name: str) -> list[str]:
        counts = {"served": self.served, "left to upstream": self.unserved, "raised": self.failed}
        parts = [f"{count:,} {what}" for what, count in counts.items() if count] + [f"{self.seconds:.2f} s"]
        parts += [f"peak {format_bytes(peak)} on {device}" for device, peak in self.peaks.items()]
        return [f"  {name}: {', '.join(parts)}", *(f"    {count:,} {why}" for why, count in self.reasons.items())]


def summary_of(tallies: dict[str, Tally]) -> str:
    if not tallies:
        return "safefit: no call came through a name that it serves."
    served, seconds = sum(each.served for each in tallies.values()), sum(each.seconds for each in tallies.values())
    total = served + sum(each.unserved + each.failed for each in tallies.values())
    heading = f"safefit served {served:,} of {total:,} call{'s' * (total != 1)}, in {seconds:.2f} s."
    return "\n".join([heading, *(line for name, tally in tallies.items() for line in tally.lines(name))])


def _without_numbers(text: str) -> str:
    return re.sub(r"\d[\d,.]*( [KMGT]?i?B)?", "", text)
