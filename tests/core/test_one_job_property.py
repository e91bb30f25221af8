"""`claim` and `decide` in a model world, where anything can happen between any two steps."""

import itertools

from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from airflow_zernel.core.claim import claim
from airflow_zernel.core.decide import decide, order_stop
from airflow_zernel.core.facts import Fault, Node, Snapshot
from airflow_zernel.core.identity import Attempt
from airflow_zernel.core.record import Diagnosis
from tests.support.records import draft

CANCELLED = Diagnosis(cause="cancelled", message="")
LIVE = ("running", "stopping")


@seed(20261225)
class World(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ids, self.now = (f"{n:04}" for n in itertools.count()), 0
        self.attempts = [Attempt(id=next(self.ids), try_number=1, max_tries=1)]
        self.clears = {self.attempts[0]: 0}  # how many clears came before each attempt
        self.has_claimed = self.is_over = False
        self.record = None
        self.generations = {}  # the state of each that was ever started or stopped
        self.submitted_after = {}  # clears, by first generation
        self.reachable = True
        self.sleepers = []  # triggers that have looked, and not yet acted

    def write(self, record):
        """Compare and swap."""
        if record.revision != (self.record and self.record.revision):
            return False
        self.record = record.replace(revision=next(self.ids))
        return True

    def snapshot(self, record):
        state = self.generations.get(record.generation)
        if not self.reachable:
            return Snapshot((Node(0, "unreachable"),))
        if state is None:
            return Snapshot((Node(0, "queued"),), has_room=True)
        fault = Fault("preempted", "") if state == "preempted" else None
        status = {"state": "failed" if fault else state, "node": 0}
        return Snapshot((Node(0, "up" if state in LIVE else "ended", status=status, fault=fault),))

    def act(self, record, snapshot):
        self.now += 100
        decision = decide(record, snapshot, self.now)
        if decision.stop and self.reachable:
            assert record.stop, "the reason is stored first"
            state = self.generations.get(record.generation, "stopped")
            self.generations[record.generation] = "stopping" if state == "running" else state
        if decision.record != record:
            self.write(decision.record)

    def halt(self):
        self.write(order_stop(self.record, CANCELLED, self.now))
        self.act(self.record, self.snapshot(self.record))

    def next_attempt(self, try_number, max_tries, *, cleared):
        attempt = Attempt(id=next(self.ids), try_number=try_number, max_tries=max_tries)
        self.clears[attempt] = self.clears[self.attempts[-1]] + cleared
        self.attempts.append(attempt)
        self.has_claimed = self.is_over = False

    @precondition(lambda self: not self.is_over)
    @rule(steps=st.integers(1, 6))
    def the_worker_works(self, steps):
        for _ in range(steps):
            self.carry_on() if self.has_claimed else self.take_slot(self.attempts[-1])

    def take_slot(self, attempt):
        action = claim(self.record, attempt)
        assert action != "give_way"
        if action == "adopt":
            assert self.submitted_after[self.record.first_generation] == self.clears[attempt], "a clear trains again"
            self.has_claimed = self.write(self.record.replace(owner=attempt))
        elif action == "replace" and not self.record.verdict:
            self.halt()
        else:
            if action == "replace" and self.submitted_after[self.record.first_generation] == self.clears[attempt]:
                assert self.record.verdict.diagnosis or self.record.stop, "a retry never throws a success away"
            number = self.record.generation + 1 if self.record else 1
            self.submitted_after[number] = self.clears[attempt]
            new = draft(attempt).replace(generation=number, first_generation=number, phase_since=self.now)
            self.has_claimed = self.write(new.replace(revision=self.record and self.record.revision))

    def carry_on(self):
        record = self.record
        if record.stop or record.verdict or record.started:
            return
        if not record.staged:
            self.write(record.replace(staged=True))
        elif record.hosts is None:
            self.write(record.replace(hosts=["gpu1"]))
        elif record.generation not in self.generations:
            self.generations[record.generation] = "running"
        else:
            self.write(record.replace(started=True))

    @precondition(lambda self: not self.attempts[-1].is_last and not self.is_over)
    @rule()
    def the_worker_crashes_and_the_task_is_retried(self):
        self.next_attempt(self.attempts[-1].try_number + 1, self.attempts[-1].max_tries, cleared=False)

    @rule()
    def the_task_is_cleared(self):
        self.next_attempt(self.attempts[-1].try_number + 1, self.attempts[-1].try_number + 1, cleared=True)

    @precondition(lambda self: self.record and self.record.owner == self.attempts[-1])
    @rule()
    def the_run_is_deleted_and_made_again(self):
        self.next_attempt(1, 1, cleared=True)
        while not self.has_claimed:  # a first try that leaves no trace cannot be told from a retry's predecessor
            self.settle()
            self.take_slot(self.attempts[-1])

    @rule()
    def the_task_is_killed(self):
        self.is_over = True
        if self.record and self.record.owner == self.attempts[-1]:
            self.halt()

    @precondition(lambda self: self.record)
    @rule(data=st.data())
    def an_earlier_worker_wakes(self, data):
        attempt = data.draw(st.sampled_from(self.attempts))
        if attempt.id < self.record.owner.id:
            assert claim(self.record, attempt) == "give_way"

    @rule(how=st.sampled_from(["succeeded", "failed", "preempted"]))
    def the_ranks_end(self, how):
        ends = {"running": how, "stopping": "stopped"}
        self.generations = {number: ends.get(state, state) for number, state in self.generations.items()}

    @rule()
    def the_network_changes(self):
        self.reachable = not self.reachable

    @precondition(lambda self: self.record and (self.record.started or self.record.stop))
    @rule(freezes=st.booleans())
    def a_trigger_looks(self, freezes):
        seen = self.record, self.snapshot(self.record)
        self.sleepers.append(seen) if freezes else self.act(*seen)

    @precondition(lambda self: self.sleepers)
    @rule()
    def a_stale_trigger_wakes(self):
        self.act(*self.sleepers.pop(0))

    @invariant()
    def at_most_one_job_lives_and_the_record_names_it(self):
        live = [number for number, state in self.generations.items() if state in LIVE]
        assert live == [] or (live == [self.record.generation] and not self.record.verdict)

    @invariant()
    def a_success_is_true(self):
        if self.record and self.record.state == "succeeded":
            assert self.generations[self.record.generation] == "succeeded"

    def settle(self):
        self.reachable = True
        self.generations = {n: "stopped" if state == "stopping" else state for n, state in self.generations.items()}

    def teardown(self):
        for _ in range(4 if self.record else 0):
            self.settle()
            self.halt()
        assert not any(state in LIVE for state in self.generations.values())
        assert self.record is None or self.record.verdict


TestWorld = World.TestCase
TestWorld.settings = settings(
    max_examples=100, phases=[Phase.generate], stateful_step_count=40, deadline=None, database=None
)
