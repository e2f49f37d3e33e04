"""Compiles, runs, copies, forks and interrupts on eight threads: `python stress.py SEED SECONDS`.

It prints how often each thing happened. A wrong result or a hang ends it with another code than 0.
Only the main thread can be interrupted, so the others take turns at doing that to it.
"""

import copy
import faulthandler
import gc
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress

import numpy as np
from models import Net, assert_same, parsed, reference

import tilewright as tw
from tilewright.locks import no_fork

THREADS = 8
PATIENCE_SECONDS = 180  # for any one action

COUNTING = """
    counting (int64 count, float[4] x) => (float[4] y) {
        y = Loop(count, "", x) <body = step (int64 i, bool c, float[4] v) => (bool d, float[4] w) {
            d = Identity(c)
            w = Cos(v)
        }>
    }
"""


def convolution(net, size):
    image = net.input(net.normal(1, 5, size, 11), [1, 5, "height", 11])
    return net.Relu(net.Conv(image, net.normal(9, 5, 3, 3), pads=[1] * 4))


def product(net, size):
    rows = net.input(net.normal(10 * size, 67), ["rows", 67])
    return net.Softmax(net.MatMul(rows, net.normal(67, 45, scale=0.1)))


def deep_formula(net, size):
    x = net.input(net.normal(size), ["length"])
    for _ in range(24):
        x = net.Tanh(x)
    return x


def sized_by_data(net, size):
    return net.NonZero(net.Relu(net.input(net.normal(size, size), ["side", "side"])))


def compiled_for_each_run(net, size):
    x = net.input(net.normal(2, size, 3), [2, "length", 3])
    return net.ReduceSum(x, net.input([size % 3]))


def case(family):
    """A model, and inputs with ONNX Runtime's outputs."""
    model = (net := Net()).model(family(net, 3))
    runs = []
    for size in (1, 2, 9, 31):
        family(net := Net(seed=size), size)
        runs.append((net.feed, reference(model, net.feed)))
    return model, runs


class Interrupt(BaseException):
    """In place of KeyboardInterrupt, which would end the test if it came at the wrong time."""


class ImportGuard:
    """Fails at once, where only a rare child that is forked during the import would hang."""

    @staticmethod
    def find_spec(name, *_):
        assert no_fork._is_owned(), f"A fork could come while {name} is imported."


class Stress:
    def __init__(self):
        families = (convolution, product, deep_formula, sized_by_data, compiled_for_each_run)
        self.cases = list(map(case, families))
        counting = parsed(COUNTING)
        feed = {"count": np.array(50), "x": np.arange(4, dtype="f")}
        self.cases.append((counting, [(feed, reference(counting, feed))]))
        self.endless_feed = feed | {"count": np.array(2**62)}
        self.modules = [tw.compile(model, threads=2) for model, _ in self.cases]
        self.counts, self.is_interruptible = Counter(), False
        for _, ((_, expected), *_) in self.cases:
            assert_same(expected, expected)  # which imports more of NumPy on first use

    def check(self, module, number, chance):
        feed, expected = chance.choice(self.cases[number][1])
        assert_same(module.run(feed), expected)

    def run(self, number, chance):
        for _ in range(20):
            self.check(self.modules[number], number, chance)

    def compile(self, number, chance):
        module = tw.compile(self.cases[number][0], threads=chance.randint(1, 4))
        self.modules[number] = module  # so that its first runs race

    def copy(self, number, chance):
        duplicate = chance.choice([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
        self.check(duplicate(self.modules[number]), number, chance)

    def fork(self, number, chance):
        if not (child := os.fork()):
            faulthandler.register(signal.SIGALRM, chain=True)  # shows where it hangs
            signal.alarm(PATIENCE_SECONDS // 2)
            try:
                assert gc.isenabled()
                self.run(number, chance)
                self.compile(number, chance)
                self.run(number, chance)
                os._exit(0)
            except BaseException:
                fail()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0, f"A child ended with {status}."

    def interrupt(self, number, chance):
        time.sleep(chance.random() / 10)
        os.kill(os.getpid(), signal.SIGINT)

    def run_for_ever(self, number, chance):
        self.modules[-1].run(self.endless_feed)
        raise AssertionError("An endless loop has ended.")

    def on_signal(self, *_):
        if self.is_interruptible:
            self.is_interruptible = False
            raise Interrupt

    def act(self, actions, chance):
        action = chance.choice(actions)
        action(chance.randrange(len(self.cases)), chance)
        self.counts[action.__name__] += 1

    def work(self, seed, is_over):
        chance = random.Random(seed)
        try:
            while not is_over.is_set():
                self.act([self.run, self.compile, self.copy, self.fork, self.interrupt], chance)
        except BaseException:
            fail()

    def lead(self, seed, seconds):
        chance, end = random.Random(seed), time.monotonic() + seconds
        while time.monotonic() < end or len(self.counts) < 6:
            faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
            try:
                self.is_interruptible = True
                self.act([self.run, self.compile, self.copy, self.run_for_ever], chance)
                self.is_interruptible = False
            except Interrupt:
                self.counts["interrupted"] += 1
            self.run(len(self.cases) - 1, chance)

    def on_unraisable(self, report):
        """Python drops an exception in a finaliser, as it would a Ctrl-C. A user presses again."""
        self.is_interruptible = isinstance(report.exc_value, Interrupt)
        if not self.is_interruptible:
            traceback.print_exception(report.exc_value)


def fail():
    with suppress(BaseException):
        traceback.print_exc()
    os._exit(1)


def main(seed, seconds):
    faulthandler.enable()
    warnings.simplefilter("ignore")
    sys.setswitchinterval(1e-4)
    limit, stress, is_over = sys.getrecursionlimit(), Stress(), threading.Event()
    sys.meta_path.insert(0, ImportGuard)
    signal.signal(signal.SIGINT, stress.on_signal)
    sys.unraisablehook = stress.on_unraisable
    others = [
        threading.Thread(target=stress.work, args=(THREADS * seed + number, is_over))
        for number in range(1, THREADS)
    ]
    try:
        for thread in others:
            thread.start()
        stress.lead(THREADS * seed, seconds)
        is_over.set()
        for thread in others:
            thread.join()
        assert gc.isenabled() and sys.getrecursionlimit() == limit
    except BaseException:
        fail()
    print(dict(stress.counts))


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
