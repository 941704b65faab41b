"""One rank's payload reaches the others as it is, and is not sent back to it."""

import functools

import numpy as np
import pytest
from simulation import Server, Simulation
from test_simulated_faults import AtRandom, assert_they_mattered, chaotic, server_faults

from psrt import _native
from psrt.compression.layout import RELAY, Run, layout_of
from psrt.protocol.messages import TensorSpec
from psrt.worker.operation import Operation

SHAPE, STEPS = (150, 131), 3
CODECS = "none", "rotate:bits=3", "threshold:threshold=1.0,feedback=0", "u8bit"


def memory(array):
    return array.reshape(-1).view(np.uint8).data


def given(giver, step):
    return np.random.default_rng([giver, step]).standard_normal(SHAPE, np.float32)


@functools.cache
def decoded(name, codec, giver, step):
    """Without a job."""
    layout, values = layout_of("float32", SHAPE, RELAY, codec), given(giver, step)
    run, payload = Run(name, step, 0, layout.chunks), _native.new_buffer(layout.up.total_bytes)
    layout.decode(run, payload[: layout.encode(run, [memory(values)], 0, payload)], memory(values))
    return values


def relay(job, rounds, faults=lambda: None):
    """`rounds` are of a giver, the ranks, and a codec. A giver that is also among all ranks decodes its own push."""
    found = []

    def script(rank):
        for step in range(STEPS):
            operations, sources = [], []
            for giver, ranks, codec in rounds:
                if rank in (ranks or [rank]):
                    tensor = TensorSpec(f"{giver} {ranks} {codec}", "float32", SHAPE, RELAY, codec, ranks)
                    sources.append(source := given(giver, step))
                    target = None if rank == giver and ranks else np.zeros(SHAPE, np.float32)
                    ends = memory(source) if rank == giver else None, None if target is None else memory(target)
                    operations.append(Operation(tensor, *ends, step=step))
                    found.extend([(target, decoded(tensor.name, codec, giver, step))] * (target is not None))
            yield from (*operations[:: -1 if rank % 2 else 1], operations)
            for source in sources:
                source[:] = np.nan

    job.run(map(script, range(len(job.workers))), faults)
    assert found and all(np.array_equal(*pair) for pair in found)


def check_server_faults(seed):
    job, chance, local_sizes = chaotic(seed)
    last = sum(local_sizes) - 1
    rounds = [(giver, ranks, chance.choice(CODECS)) for giver in (0, last) for ranks in ((), (0, last))]
    relay(job, rounds, strikes := AtRandom(job, chance, server_faults(job, chance), STEPS * len(rounds)))
    assert not strikes.left
    return job.fired


def test_deaths_and_lost_frames_change_no_bit():
    assert_they_mattered(check_server_faults, range(80), ["server death", "lost frame", "held result", "duplicate"])


@pytest.mark.parametrize(("ranks", "receivers"), [((), 3), ((1, 3), 1)])
def test_a_payload_crosses_the_network_once_for_each_receiver(ranks, receivers):
    class Counting(Simulation):
        crossed = 0

        def send(self, sender, receiver, header, payload, from_held=False):
            server, worker = (sender, receiver) if isinstance(sender, Server) else (receiver, sender)
            self.crossed += len(payload) * (server.port != worker.machine)
            super().send(sender, receiver, header, payload, from_held)

    relay(job := Counting((1,) * 4, [0.25] * 4, lambda rank: (1 << 20, 64)), [(1, ranks, "rotate")])
    assert job.crossed == STEPS * receivers * layout_of("float32", SHAPE, RELAY, "rotate").total_bytes


@pytest.mark.parametrize("codec", ["topk", "rotate:momentum=0.9", "rotate:clip=1", "thc", "signsgd", "powersgd"])
def test_codecs_that_need_state_or_a_server_are_refused(codec):
    with pytest.raises(ValueError, match=f"{codec.partition(':')[0]}.* needs? a"):
        layout_of("float32", SHAPE, RELAY, codec)
