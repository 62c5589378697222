"""Seeded fuzzing. `--rounds 100` makes it a hundred times as long."""

import contextlib
import random
from functools import partial

import msgpack
import pytest

from gpusched.errors import ProtocolError
from gpusched.protocol import messages
from gpusched.protocol.codec import Decoder, encode
from gpusched.protocol.jobs import Extras, Job, Launch, Measured
from gpusched.protocol.kernels import Source
from gpusched.scheduler import events
from gpusched_worker.compiler.prune import Program
from support import ROOT
from units.split_simulation import SHARD, STENCIL, SplitSimulation

DECODER = Decoder(messages.ForScheduler)
unpack = partial(msgpack.unpackb, unicode_errors="replace", strict_map_key=False)
ODD_VALUES = [
    0,
    1,
    -1,
    2,
    3,
    255,
    2**31,
    2**47,
    2**63,
    -(2**63),
    0.5,
    float("nan"),
    None,
    True,
    [],
    b"",
    "x",
]


class Recorder(SplitSimulation):
    """Its contexts report success without looking, as the scheduler must survive either way."""

    def __init__(self):
        self.sent = []
        super().__init__([1e-4, 1e-3])

    def tell(self, event):
        if isinstance(event, events.ClientSent):
            self.sent.append(encode(event.message))
        super().tell(event)

    def duration(self, worker, work):
        return 1e-4

    def _run(self, context, run):
        measured = Measured(self.now, 0, 0, [(len(getattr(run, "jobs", [0])), 1e-4)])
        self.tell(events.RunEnded(context, messages.Ran(run.run, measured)))

    _move = _run


def conversation():
    run = Recorder()
    a, b = (run.create_array(0, 5000) for _ in range(2))
    for declared in ((True, True), (False, False), None):
        run.step(a, b, 5000, 1, declared)
    run.transfer(b, 5000, 10, 4000)
    step = DECODER.decode(run.sent[2])
    job = Job(
        900, 0, b"", b"", 0, step.jobs[0].resident, Extras(repeat=3, stretches=[(77, 0, 9, 3)])
    )
    more = [
        messages.DefinePlan(1, 99, step.launches, step.jobs),
        messages.Submit([Launch(99)], [job]),
        messages.Cancel(2, [900, 3]),
        messages.ReleaseArray(a),
        messages.ReleaseKernel(SHARD),
        messages.ReleaseKernel(STENCIL),
    ]
    return run.sent + [encode(message) for message in more]


def mutated(value, chance):
    if isinstance(value, list) and value and chance.random() < 0.93:
        index = chance.randrange(len(value))
        return [*value[:index], mutated(value[index], chance), *value[index + 1 :]]
    if isinstance(value, bytes) and value and chance.random() < 0.8:
        return damaged(value, chance)
    return chance.choice(
        [*ODD_VALUES, [value] * 2]
        if chance.random() < 0.9
        else [value * 2 if isinstance(value, list) else 7]
    )


def damaged(data, chance):
    at = chance.randrange(len(data))
    return data[:at] + chance.choice([b"", chance.randbytes(1) + data[at + 1 :], data[at + 1 :]])


def test_no_message_breaks_the_codec_or_the_scheduler(rounds):
    original = conversation()
    for seed in range(1500 * rounds):
        chance, run = random.Random(seed), Recorder()
        for data in original:
            for _ in range(3 if chance.random() < 0.3 else 0):
                bad = (
                    damaged(data, chance)
                    if chance.random() < 0.2
                    else msgpack.packb(mutated(unpack(data), chance))
                )
                with contextlib.suppress(ProtocolError):
                    DECODER.decode(bad)
                    data = bad
            run.tell(events.ClientSent(0, DECODER.decode(data)))
            for _ in range(chance.randrange(9)):
                run.advance()
        run.tell(events.ClientLeft(0))
        run.finish()
        stores = (run.state.host, *run.state.workers.values())
        assert not any(store.used for store in stores), seed


@pytest.mark.parametrize(
    "path", ["tests/splitting/kernels.cu", "workers/gpusched_worker/cpu/include/gpusched_threads.h"]
)
def test_no_text_breaks_the_scanner_or_moves_a_line(path, rounds):
    whole = (ROOT / path).read_text()
    scraps = [
        *"{}()[]<>;:'\"#\\\n",
        "/*",
        "//",
        "#if 0\n",
        "#else\n",
        "#endif\n",
        'R"(',
        "namespace ",
        "{" * 500,
    ]
    for seed in range(150 * rounds):
        chance = random.Random(seed)
        text = whole[chance.randrange(len(whole)) :][:1500]
        for _ in range(chance.randint(1, 12)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice(scraps) + text[at + chance.choice([0, 1, 30]) :]
        program = Program(Source("f", {"f": text}))
        pruned = program.pruned(chance.choice([None, "blur", *program.templates()]))["f"]
        assert [*map(len, pruned.split("\n"))] == [*map(len, text.split("\n"))], seed
