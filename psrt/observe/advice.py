"""Remedies for a slow step, limited to what this job's user can change."""

from collections.abc import Sequence

from psrt.observe.recorder import ANOTHER_LAUNCHER, ONE_HOST, ROLES
from psrt.observe.traces import Process

_FEWEST_BITS = "rotate:bits=1"
_MILDER = {"none", "fp16", "bf16", "quant", "rotate", "thc", "qsgd", "dithering", "natural", "u8bit", "sketch"}


class Advice:
    def __init__(self, workers: Sequence[Process]) -> None:
        self._launcher, self._expected = workers[0].launcher, workers[0].expected
        self._codecs = {event.details["codec"] for worker in workers for event in worker.events["round"]} - {"none"}
        stated = [event.details for worker in workers for event in worker.events["compression"]]
        self._setting = str(stated[-1]["setting"]) if stated else ""
        self._is_auto = bool(stated and stated[-1]["auto"])

    def _set(self, spec: str) -> str:
        forms = {"--compression": "pass --compression {}", "PSRT_COMPRESSION": "set PSRT_COMPRESSION={}"}
        return forms.get(self._setting, 'set compression="{}"').format(spec)

    def on(self, part: str) -> str:
        """`part` is the one that the ranks waited for longest."""
        if part == "wire":
            return self._on_wire()
        if part == "server":
            more = {
                ROLES: "add some, give them cores",
                ONE_HOST: "add some with --servers",
                ANOTHER_LAUNCHER: "give each node's first rank more cores, which its server shares",
            }
            return (
                f"Servers are the limit: {more.get(self._launcher, more[ROLES])}, or raise BYTEPS_SERVER_ENGINE_THREAD."
            )
        if part != "engine" and self._codecs:
            cheaper = "" if self._is_auto else f", or {self._set('auto')}"
            return f"Codec work is the limit: raise BYTEPS_THREADPOOL_SIZE{cheaper}."
        return "The worker's engine is the limit: leave each rank a free core, and exchange fewer, larger tensors."

    def _on_wire(self) -> str:
        if self._launcher == ONE_HOST or not self._expected["server"]:
            return "This job is on one host, so the wait is for cores, not for a network: run fewer processes."
        if not self._codecs and not self._is_auto:
            first = self._set("auto") if self._setting else "compress what is exchanged"
        elif any(codec.partition(":")[0] in _MILDER and "bits=1" not in codec for codec in self._codecs or ["none"]):
            first = self._set(_FEWEST_BITS)
        else:
            first = "exchange less often, by accumulating gradients over more batches"
        spare = ", or add spare servers; `psrt plan` predicts the gain" if self._launcher == ROLES else ""
        return (
            f"The network is the limit: {first}{spare}. "
            "Where processes outnumber cores, waiting for a core also counts as wire."
        )
