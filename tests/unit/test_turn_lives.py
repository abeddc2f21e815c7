"""A seeded property of the turn's state machine: any order of events keeps the promises."""

import random
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import count

import pytest

from support.memory import MODEL, TERMS, Memory, funds, proposed
from turngate.contracts import pb
from turngate.contracts.config import TurnsConfig
from turngate.contracts.errors import Refusal
from turngate.contracts.history import Call, Message, Step, Text, ToolOutput, UserMessage
from turngate.contracts.ids import new_id
from turngate.contracts.messages import FINAL_STATES
from turngate.contracts.models import FailureClass, Finish, ProviderFailure, Reply
from turngate.contracts.money import Report, Usage
from turngate.contracts.temporal import AttemptArgs
from turngate.contracts.turns import State, TurnSetup
from turngate.db.snapshots import Snapshot
from turngate.rules import retries
from turngate.rules.moves import CallModel, RunTools, next_move
from turngate.rules.steps import Situation, conclude
from turngate.turns import actions, claims, control, sessions, steps
from turngate.turns.advance import advance
from turngate.turns.delegation import delegate
from turngate.turns.history import record_step
from turngate.turns.model_calls import close_call
from turngate.turns.tool_calls import finish_call, make_wait, mark

SETUP = TurnSetup(pb.Agent(), TERMS)
IF_BUSY = [pb.IF_BUSY_UNSPECIFIED, pb.IF_BUSY_STEER, pb.IF_BUSY_INTERRUPT]


def has_room(*_):
    """Only its name counts."""


class Life(Memory):
    """One session, with a caller and with workers that act at random."""

    def __init__(self, seed, balance=10**9):
        super().__init__(funds(balance))
        self.chance, self.numbers, self.accepted = random.Random(seed), count(1), []
        create = partial(sessions.create, account_id="acme", new=pb.Session(id=new_id("ses")))
        self.session_id = self.apply(Snapshot(self.now), create)["session_id"]

    def has_room(self, _account_id):
        return True

    def active(self):
        """The turns that have a workflow which wants an attempt."""
        rows = self.tables["sessions"].values()
        return [self.turn(row["active_turn_id"]) for row in rows if row["active_turn_id"]]

    def start(self, if_busy=pb.IF_BUSY_UNSPECIFIED, priority="next"):
        new = control.NewInput(
            UserMessage((Text("go"),), f"in{next(self.numbers)}"), if_busy, priority
        )
        start = partial(control.start_turn, new=new, terms_for=lambda *_: TERMS, max_waiting=5)
        self.accepted.append(started := self.change_session(self.session_id, start))
        return started["turn_id"]

    def claim(self, turn_id, fault=""):
        args = AttemptArgs(turn_id, next(self.numbers), fault)
        claimant = claims.Claimant("worker", args, self.now, has_room)
        self.change_turn(turn_id, partial(claims.claim, claimant=claimant))

    def write(self, turn_id, *decisions):
        self.change_turn(turn_id, lambda turn: [each(turn) for each in (*decisions, advance)])

    def admit(self, turn_id):
        self.write(turn_id, partial(steps.admit, call=proposed(), config=TurnsConfig()))

    def reply(self, turn, calls=0, failure=None):
        call = self.find_open(self.session(turn.session_id).open_call_id)
        ids = [f"call{next(self.numbers)}" for _ in range(calls)]
        blocks = (Message("message", "Text."), *(Call(each, "tool", "{}", each) for each in ids))

        def record(draft):
            if failure:
                draft.progress = retries.after_step_failure(
                    *(draft.progress, ProviderFailure(failure, ""), retries.Clock(draft.now, 1, 0)),
                    models=1,
                    more_caution=None,
                    is_larger=False,
                )
                return
            conclusion = conclude(draft.progress, Reply(blocks, Finish.STOP, None), Situation())
            draft.progress = conclusion.progress
            record_step(draft, Step(call.id, MODEL.name, conclusion.blocks))

        outcome, report = "failed" if failure else "completed", Report(Usage(90, output_tokens=40))
        self.write(turn.id, record, partial(close_call, call=call, outcome=outcome, report=report))
        return ids

    def use_tool(self, call_id):
        call, asked = Call(call_id, "tool", "{}", call_id), pb.Action(kind=pb.ACTION_KIND_APPROVAL)
        name = self.chance.choice([None, "named"])
        return self.chance.choice(
            [
                lambda turn: finish_call(turn, call_id, "Done."),
                lambda turn: mark(turn, call_id, "started"),
                lambda turn: make_wait(turn, call_id, "sleep", 30),
                lambda turn: actions.open_action(turn, call, asked, 60),
                lambda turn: delegate(turn, call_id, SETUP, name, "Help.", 90),
            ]
        )

    def work(self, turn, *, is_calm=False):
        """What the turn's workflow and its attempt would do next."""
        move, chance = next_move(turn.progress, self.now), self.chance
        if turn.state is not State.RUNNING or not turn.attempt_open:
            self.claim(turn.id)
        elif turn.progress.admission.calling:
            failures = [None] * 6 + [FailureClass.TRANSIENT, FailureClass.REJECTED]
            self.reply(
                turn, *() if is_calm else (chance.choice([0, 1, 3]), chance.choice(failures))
            )
        elif isinstance(move, RunTools):
            call_id = chance.choice(move.calls).call_id
            done = partial(finish_call, call_id=call_id, result="Done.")
            self.write(turn.id, done if is_calm else self.use_tool(call_id))
        elif isinstance(move, CallModel):
            self.admit(turn.id)
        else:
            self.write(turn.id)

    def answer(self):
        if unanswered := [a for a in self.tables["actions"].values() if "state" not in a]:
            action = self.chance.choice(unanswered)
            result = self.chance.choice([None, (Text("No."),)])
            answer = actions.Answer(pb.ActionResolved(outcome="answered"), b"digest", result)
            self.change_turn(
                action["turn_id"], lambda turn: actions.resolve(turn, action["id"], answer)
            )

    def disturb(self):
        chance = self.chance
        turn_id = chance.choice(list(self.tables["turns"]))
        self.now += timedelta(seconds=chance.choice([0, 0, 40]))
        with suppress(Refusal):
            chance.choice(
                [
                    lambda: self.start(
                        chance.choice(IF_BUSY), chance.choice(["now", "next", "later"])
                    ),
                    lambda: self.change_turn(turn_id, partial(control.cancel_turn, reason="")),
                    lambda: self.change_turn(turn_id, partial(control.pause_turn, seconds=50)),
                    lambda: self.change_turn(turn_id, control.resume_turn),
                    lambda: [self.claim(turn.id, "timeout") for turn in self.active()[:1]],
                    self.answer,
                ]
            )()

    def check(self):
        turns = [self.turn(turn_id) for turn_id in self.tables["turns"]]
        moving = [turn.session_id for turn in turns if turn.state in (State.RUNNING, State.WAITING)]
        assert len(moving) == len(set(moving))
        for turn in turns:
            session = self.session(turn.session_id)
            assert turn.state.is_final or turn.id in (session.active_turn_id, *session.queue)
            assert (turn.state is State.WAITING) == (turn.wait_until is not None)
            assert turn.open_actions == len(self.pending(turn.root_turn_id, turn.id, 0, ()))
        holds = [call.hold_micros for call in self.open_in_tree()]
        assert (self.account.held_micros, self.account.open_calls) == (sum(holds), len(holds))
        assert self.account.free_micros >= 0


def assert_each_turn_ended_once(life):
    for session_id, events in life.events.items():
        assert [event.sequence for event in events] == list(range(1, len(events) + 1))
        assert life.session(session_id).last_sequence == len(events)
    for turn in map(life.turn, life.tables["turns"]):
        own = [event for event in life.events[turn.session_id] if event.turn_id == turn.id]
        ends = [e for e in own if pb.Event.FromString(e.body).turn_changed.state in FINAL_STATES]
        assert [end.sequence for end in ends] == [own[-1].sequence] == [turn.end_sequence]


def assert_each_call_has_its_result(life):
    for session_id, entries in life.history.items():
        assert sorted(entries) == list(range(1, life.session(session_id).last_position + 1))
        items = [entries[position].item for position in sorted(entries)]
        calls = [call.id for item in items if isinstance(item, Step) for call in item.calls]
        assert [item.call_id for item in items if isinstance(item, ToolOutput)] == calls


@pytest.mark.parametrize("seed", range(30))
def test_whatever_befalls_a_session_its_turns_end_once_and_pay_once(seed):
    balance = 10**9 if seed % 3 else 2500
    life = Life(seed, balance)
    life.start()
    for number in range(120):
        if (active := life.active()) and life.chance.random() < 0.8:
            life.work(life.chance.choice(active))
        else:
            life.disturb()
        if number % 10 == 0:
            life.check()
    for _ in range(300):
        if not (active := life.active()):
            break
        life.now += timedelta(hours=3)
        life.work(active[-1], is_calm=True)
    life.check()
    assert (life.active(), life.tables["inputs"]) == ([], {})
    assert_each_turn_ended_once(life)
    assert_each_call_has_its_result(life)
    records = [event.usage_recorded for event in life.ledger if event.HasField("usage_recorded")]
    assert sorted(record.model_call_id for record in records) == sorted(life.tables["model_calls"])
    charged = sum(record.charged_micros for record in records)
    assert balance - life.account.balance_micros == charged
    assert life.session(life.session_id).charged_micros == charged


def test_cancelling_many_delegates_starts_the_decision_again_only_a_few_times():
    def restarts(width):
        life = Life(0)
        life.claim(root := life.start())
        life.admit(root)
        for call_id in life.reply(life.turn(root), calls=width):
            life.write(
                root,
                lambda turn, call_id=call_id: delegate(turn, call_id, SETUP, None, "Help.", 90),
            )
        for child in life.active()[1:]:
            life.claim(child.id)
            life.admit(child.id)
        before = life.restarts
        life.change_turn(root, partial(control.cancel_turn, reason=""))
        assert life.account.open_calls == 0
        return life.restarts - before

    assert restarts(16) == restarts(1)
