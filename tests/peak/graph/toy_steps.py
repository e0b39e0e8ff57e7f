"""Steps small enough to reason about, and a slow simulation that is surely right."""

import random

from knaplab.peak import Step


def chain(layers=4, wide=40, narrow=10, **changes):
    """Layers of two products, with a wide tensor between narrow ones, and their backward pass."""
    count = 2 * layers
    sizes = [wide, narrow] * layers
    forward = [[op - 1] if op else [] for op in range(count)]
    # Backward operation k reads the gradient before it and the input of its forward operation.
    backward = [[], *([count + k, *forward[count - 1 - k]] for k in range(count))]
    modules = [f"layers.{op // 2}.{'down' if op % 2 else 'up'}" for op in range(count)]
    columns = {
        "ops": ["mm"] * count + ["seed"] + ["mm_backward"] * count,
        "modules": [*modules, "", *reversed(modules)],
        "flops": [1000] * count + [0] * (count + 1),
        "workspace": [0] * (2 * count + 1),
        "reads": forward + backward,
        "first_backward": count,
        "producer": range(2 * count + 1),
        "size": sizes + [1] * (count + 1),
        "gradients": [2 * count],
    }
    return Step(**columns | changes)


def tangled(seed, early=8, late=6):
    """A random graph, with operations that have two results and some that either pass may run."""
    rng = random.Random(seed)
    producer, reads = [], []
    movable = sorted(rng.sample(range(1, early), 2))
    for op in range(early + late):
        readable = [
            t for t, p in enumerate(producer) if op >= early or op in movable or p not in movable
        ]
        reads.append(rng.sample(readable, min(len(readable), rng.randint(1, 3))))
        producer += [op] * rng.choice((1, 1, 1, 2))
    return Step(
        ops=["op"] * len(reads),
        modules=[""] * len(reads),
        flops=[rng.choice((0, 100, 700)) for _ in reads],
        workspace=[rng.choice((0, 0, 15)) for _ in reads],
        reads=reads,
        first_backward=early,
        producer=producer,
        size=[rng.randint(1, 50) for _ in producer],
        gradients=[len(producer) - 1],
        outputs=[producer.index(max(set(range(early)) - set(movable)))],
        movable=movable,
    )


def replay(step, kept):
    """Return (peak, FLOPs recomputed) by running both passes with a set of live tensors."""

    def pull(op, order, available):
        missing, waiting = set(), [op]
        while waiting:
            if (other := waiting.pop()) not in order and other not in missing:
                missing.add(other)
                waiting += [step.producer[t] for t in step.reads[other] if t not in available]
        order += sorted(missing)

    backward, forward = [], []
    for op in range(step.first_backward, len(step.ops)):
        pull(op, backward, kept)
    saved = {t for op in backward for t in step.reads[op] if t in kept}
    for op in {*range(step.first_backward)} - {*step.movable} | {step.producer[t] for t in saved}:
        pull(op, forward, ())
    moments = [("forward", op) for op in sorted(forward)] + [("backward", op) for op in backward]
    held = {("forward", t) for t in step.outputs} | {("backward", t) for t in step.gradients}

    live, peak = set(), 0
    for index, (phase, op) in enumerate(moments):
        live |= {(phase, t) for t, producer in enumerate(step.producer) if producer == op}
        peak = max(peak, sum(step.size[t] for _, t in live) + step.workspace[op])
        live &= held | {
            ("forward" if t in saved else later, t)
            for later, reader in moments[index + 1 :]
            for t in step.reads[reader]
        }
    return peak, sum(step.flops[op] for op in set(forward) & set(backward))
