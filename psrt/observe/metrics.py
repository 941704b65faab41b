"""A job's status as Prometheus metrics. Imported only when PSRT_METRICS_PORT is set."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from psrt.config import Config
from psrt.errors import SetupError
from psrt.observe.findings import stragglers
from psrt.protocol.progress import MemberStatus, Status
from psrt.transport.addresses import host_port

_LABELS = "role", "rank", "host"
_Kind = type[CounterMetricFamily] | type[GaugeMetricFamily]
# The metric, its kind, the field of `Progress`, whether servers have it, and its meaning.
_OF_MEMBERS: tuple[tuple[str, _Kind, str, bool, str], ...] = (
    ("sent_bytes", CounterMetricFamily, "bytes_sent", True, "Bytes sent between workers and servers"),
    ("received_bytes", CounterMetricFamily, "bytes_received", True, "Bytes received between workers and servers"),
    ("cpu_seconds", CounterMetricFamily, "cpu_seconds", True, "CPU time of the process"),
    ("steps", CounterMetricFamily, "steps", False, "Backward passes whose gradients were exchanged"),
    ("dense_sent_bytes", CounterMetricFamily, "dense_bytes_sent", False, "What was sent, before compression"),
    ("encode_seconds", CounterMetricFamily, "encode_seconds", False, "CPU time spent encoding"),
    ("decode_seconds", CounterMetricFamily, "decode_seconds", False, "CPU time spent decoding"),
    ("wait_seconds", CounterMetricFamily, "wait_seconds", False, "Time spent blocked on results"),
    ("step_seconds", GaugeMetricFamily, "step_seconds", False, "Median time of the last few steps"),
    ("compute_seconds", GaugeMetricFamily, "compute_seconds", False, "The same, without waiting"),
    ("pending_rounds", GaugeMetricFamily, "pending", False, "Rounds under way"),
    ("oldest_pending_seconds", GaugeMetricFamily, "oldest_seconds", False, "Age of the oldest round under way"),
)
_OF_CODECS = {
    "relative_error": "Norm of the result's error, over the exact mean's",
    "norm_ratio": "Norm of the result, over the exact mean's",
    "residual_ratio": "Norm of the residual, over the exact mean's",
    "growing_residual": "1 if some tensor's residual keeps growing",
}


def _per_member(
    kind: _Kind, name: str, meaning: str, members: list[MemberStatus], value: Callable[[MemberStatus], float]
) -> Metric:
    family = kind(f"psrt_{name}", meaning, labels=_LABELS)
    for member in members:
        family.add_metric([member.role, str(member.rank), member.hostname], value(member))
    return family


class Exporter(Collector):
    """Serves the last `status` that it was given, from a thread of its own."""

    def __init__(self, config: Config) -> None:
        self.status = Status("", 0, 0.0, "", ())
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(config.metrics_port, config.metrics_host, registry)
        except OSError as error:
            place = host_port(config.metrics_host, config.metrics_port)
            raise SetupError(
                f"cannot serve metrics on {place} (PSRT_METRICS_HOST, PSRT_METRICS_PORT): {error.strerror}"
            ) from None

    def collect(self) -> Iterator[Metric]:
        status = self.status
        yield GaugeMetricFamily("psrt_epoch", "The version of the job's membership", status.epoch)
        counts = GaugeMetricFamily("psrt_members", "Processes in the job", labels=["role"])
        for role in ("worker", "server"):
            counts.add_metric([role], sum(member.role == role for member in status.members))
        yield counts
        ranked = [member for member in status.members if member.rank >= 0]
        workers, slow = [member for member in ranked if member.role != "server"], stragglers(status)
        for name, kind, field, of_servers, meaning in _OF_MEMBERS:
            members = ranked if of_servers else workers
            yield _per_member(kind, name, meaning, members, lambda m, f=field: getattr(m.progress, f))  # type: ignore[misc]
        gauge = GaugeMetricFamily
        yield _per_member(gauge, "silent_seconds", "Time since the last report", ranked, lambda m: m.silent_seconds)
        yield _per_member(gauge, "straggler", "1 if the others wait for it", workers, lambda m: m.rank in slow)
        for name, meaning in _OF_CODECS.items():
            family = gauge(f"psrt_codec_{name}", meaning, labels=(*_LABELS, "codec"))
            for worker, codec in [(each, codec) for each in workers for codec in each.progress.codecs]:
                value = getattr(codec, name)
                labels = [worker.role, str(worker.rank), worker.hostname, codec.codec]
                family.add_metric(labels, bool(value) if isinstance(value, str) else value)
            yield family

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
