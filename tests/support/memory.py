"""One account's rows in memory, so that decisions can be run without Postgres."""

import copy
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from turngate.billing.admission import ProposedCall
from turngate.contracts import pb
from turngate.contracts.config import ProviderConfig
from turngate.contracts.history import Entry
from turngate.contracts.models import Model
from turngate.contracts.money import TOKEN_METERS, Bound, Price, Tariff, Usage
from turngate.contracts.turns import TurnTerms
from turngate.db.formats import ITEM, load_setup
from turngate.db.queries.actions import StoredAction
from turngate.db.queries.events import NewEvent
from turngate.db.queries.model_calls import _CALL
from turngate.db.queries.sessions import SessionAgent
from turngate.db.rows import SESSION, TURN
from turngate.db.snapshots import Snapshot
from turngate.rules.credit import Credit, Grant, Subscription
from turngate.rules.funds import Funds
from turngate.turns.drafts import Undecided, decide

# Every token costs one micro.
TARIFF = Tariff({"": Price(dict.fromkeys(TOKEN_METERS, Decimal(1)))})
MODEL = Model("model", "provider", "upstream", 100_000, 1000, TARIFF)
TERMS = TurnTerms((MODEL,), None, None, 100, Decimal(0))
PROVIDER = ProviderConfig(api="openai-chat", base_url="http://127.0.0.1:9")


def proposed(prompt_tokens=100, output_tokens=1000, **more):
    expected, bound = Usage(prompt_tokens), Bound(prompt_tokens)
    return ProposedCall("step", MODEL, PROVIDER, expected, bound, output_tokens, **more)


def funds(balance, held=0, calls=0, credit_line=0, threshold=0, max_calls=0):
    """Any credit is in one grant."""
    figures = (balance, balance, held, calls, credit_line, threshold, max_calls)
    return Funds("acme", *figures, False, False, "grant" if balance > 0 else None)


class Memory:
    """A query is answered by the method of its name."""

    def __init__(self, account):
        self.account = account
        self.now = datetime(2027, 1, 1, tzinfo=UTC)
        self.tables = defaultdict(dict)
        if (balance := account.balance_micros) > 0:
            grant = Grant("grant", "acme", "", "", balance, balance, 0, "active", *[self.now] * 2)
            self.tables["grants"][grant.id] = grant._asdict()
        self.events, self.history = defaultdict(list), defaultdict(dict)
        self.ledger, self.effects = [], []
        self.restarts = 0

    def change_turn(self, turn_id, decision):
        return self.apply(self.lock_turn(turn_id), lambda draft: decision(draft.turn(turn_id)))

    def change_session(self, session_id, decision):
        snapshot = self.lock_session(session_id)
        return self.apply(snapshot, lambda draft: decision(draft.session(session_id)))

    def decide(self, snapshot, decision):
        """It also checks that the decision is pure."""
        while isinstance(decided := decide(snapshot, decision), Undecided):
            self.restarts += 1
            facts = {r: getattr(self, r.query.__name__)(*r.arguments) for r in decided.reads}
            snapshot = replace(snapshot, facts={**snapshot.facts, **facts})
        facts = copy.deepcopy(list(snapshot.facts.values()))
        assert decide(snapshot, decision) == decided
        assert facts == list(snapshot.facts.values())
        return decided

    def apply(self, snapshot, decision):
        decided = self.decide(snapshot, decision)
        for write in decided.changes.writes:
            self._store(write.statements[0], dict(write.values))
        self.effects += decided.changes.effects
        self.now += timedelta(milliseconds=1)
        return decided.result

    def _store(self, statement, values):
        name, rows = statement.table.name, self.tables[statement.table.name]
        if name == "accounts":
            self._store_account(values)
        elif name == "grants":
            rows[values["id"]] = values
        elif name == "account_credit":
            self.account = self.account._replace(
                **{name: values[name] for name in values.keys() & Funds._fields}
            )
        elif name == "single_events":
            new = map(NewEvent, *(values[column] for column in NewEvent._fields))
            self.events[values["session_id"]] += new
        elif name == "history":
            columns = (values["position"], values["turn_id"], map(ITEM.load, values["item"]))
            for entry in map(Entry, *columns):
                assert self.history[values["session_id"]].setdefault(entry.position, entry) is entry
        elif statement.is_delete:
            for input_id in values["ids"]:
                del rows[input_id]
        elif statement.is_update:
            rows[values["id"]] |= values
        elif "id" in values:
            assert rows.setdefault(values["id"], values) is values

    def _store_account(self, values):
        old = self.account
        if "contended_until" in values:
            self.account = old._replace(is_contended=True)
            return
        if "micros" in values:
            amount, held, calls = 0, values["micros"], values["calls"]
        else:
            self.ledger.append(pb.BillingEvent.FromString(values["body"]))
            amount = values["amount_micros"]
            held, calls = -values["released_micros"], -values["released_calls"]
        self.account = old._replace(
            balance_micros=old.balance_micros + amount,
            highest_balance_micros=old.balance_micros + amount,
            held_micros=old.held_micros + held,
            open_calls=old.open_calls + calls,
        )

    def _load(self, format, table, row_id):
        return format.load({f"{table}_{name}": v for name, v in self.tables[table][row_id].items()})

    def turn(self, turn_id):
        return self._load(TURN, "turns", turn_id)

    def session(self, session_id):
        return self._load(SESSION, "sessions", session_id)

    def lock_turn(self, turn_id):
        turn = self.turn(turn_id)
        return Snapshot(self.now, self.session(turn.session_id), turn, self.account, True)

    def lock_session(self, session_id):
        return Snapshot(self.now, self.session(session_id), is_locked=True)

    def lock_funds(self, _account_id):
        return self.account

    def read_credit(self, _account_id):
        return Credit(tuple(Grant(**row) for row in self.tables["grants"].values()), Subscription())

    def last_kind(self, _account_id):
        return self.ledger[-1].WhichOneof("kind") if self.ledger else None

    def open_tool_calls(self, _account_id):
        return []

    def first_for_holds(self, _account_id):
        return None

    def is_gone(self, _worker_id):
        return False

    def read_agent(self, session_id):
        return SessionAgent(self.tables["sessions"][session_id]["agent"], "", 0)

    def find_delegate(self, parent_id, name):
        found = (s for s in self.tables["sessions"].values() if s.get("parent_id") == parent_id)
        return next((session["id"] for session in found if session["delegate_name"] == name), None)

    def read_inputs(self, _session_id, ids):
        return {name: ITEM.load(self.tables["inputs"][name]["item"]) for name in ids}

    def read_setup_of_input(self, turn_id, input_id):
        row = self.tables["turns"][turn_id] | self.tables["inputs"][input_id]
        return load_setup(row["agent"], row["plan"])

    def read_history(self, session_id, after, _count):
        return [self.history[session_id][after + 1]], False

    def streamed_since(self, *_):
        return {"message": "Half an ans"}, 11

    def open_in_tree(self, *_):
        return list(filter(None, map(self.find_open, self.tables["model_calls"])))

    def find_open(self, call_id):
        is_open = "settle_time" not in self.tables["model_calls"][call_id]
        return self._load(_CALL, "model_calls", call_id) if is_open else None

    def find_action(self, _account_id, action_id):
        row = self.tables["actions"][action_id]
        action = pb.Action.FromString(row["body"])
        state, digest = row.get("state", "open"), row.get("answer_digest")
        return StoredAction(action, state, digest, False, "", row["root_turn_id"])

    def open_of_turn(self, root_turn_id, _turn_id):
        rows = (a for a in self.tables["actions"].values() if a["root_turn_id"] == root_turn_id)
        return {a["id"]: self.find_action("", a["id"]) for a in rows if "state" not in a}

    def pending(self, root_turn_id, turn_id, _count, without):
        actions = (stored.action for stored in self.open_of_turn(root_turn_id, turn_id).values())
        return [a for a in actions if turn_id in (a.turn_id, root_turn_id) and a.id not in without]
