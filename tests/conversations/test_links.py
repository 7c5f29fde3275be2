"""Which exchange a request continues."""

import itertools
import json
import random

import pytest

from asgi_recorder._apis import dialect_named
from asgi_recorder._conversations.scanner import Scanner
from tests.conversations.support import APIS, Call, Traffic, Writer, assistant, request_in, result, user
from tests.support.asgi import call as asgi_call
from tests.support.asgi import chat_reply, get, host, recorded
from tests.support.runs import interleaved

HI, HELLO = user("Hi"), assistant("Hello! How can I help you today?")
SHORT_REPLIES = ("Done.", "Yes.", "You are welcome!")


def each_said(change):
    return lambda history: [change(one) if one.role == "assistant" else one for one in history]


def each_call(change):
    return lambda history: [one._replace(call=change(one.call)) if one.call else one for one in history]


def cleared(history):
    return [one._replace(text="[cleared]") if one.role == "tool" else one for one in history[:-2]] + history[-2:]


def with_context(history):
    """What was retrieved stands in the last question alone."""
    return [*history[:-1], history[-1]._replace(text=f"Context: {len(history)} documents. {history[-1].text}")]


REWRITES = {
    "nothing": list,
    "reasoning dropped": each_said(lambda one: one._replace(thought="")),
    "reasoning in the text": each_said(lambda one: assistant(f"<think>{one.thought}</think>{one.text}", one.call)),
    "respaced": each_said(lambda one: one._replace(text=one.text.replace(" ", "\n") + " ")),
    "text cut": each_said(lambda one: one._replace(text=one.text[:60])),
    "text appended": each_said(lambda one: one._replace(text=one.text + "\nObservation: 1" * (len(one.text) > 30))),
    "text beside a call dropped": each_said(lambda one: one._replace(text="") if one.call else one),
    "ids dropped": each_call(lambda call: call._replace(id="")),
    "ids replaced": each_call(lambda call: call._replace(id="own-" + call.id[::-1])),
    "arguments reordered": each_call(lambda call: call._replace(arguments=dict(reversed(call.arguments.items())))),
    "results cleared": cleared,
    "context in the last question": with_context,
    "a window": lambda history: history[-5:],
    "the first question and a window": lambda history: history[:1] + history[1:][-4:],
    "seeded": lambda history: [user("What is 2 + 2?"), assistant("It is 4."), *history],
    "compacted": lambda history: [user(f"Summary of {len(history)}."), *history[-4:]] if len(history) > 6 else history,
}


def client(traffic, seed, rewrite, apis, turns=8):
    """Yields the id of each exchange and of its parent. It uses tools, retries, and asks again for another reply."""
    write, parent = Writer(seed), None
    rng, history = write.rng, [user(write.text())]
    for api in itertools.islice(itertools.cycle(apis), turns):
        if rng.random() < 0.15:
            yield traffic.send(rewrite(history), rng.choice([None, assistant(write.text())]), api), parent
        call = write.call() if rng.random() < 0.5 else None
        text = rng.choice(SHORT_REPLIES) if parent and rng.random() < 0.2 else write.text(rng.choice([5, 15, 80]))
        said = assistant(text, call, rng.choice(["", write.text()]))
        id = traffic.send(rewrite(history), said, api, system=f"It is 10:{len(history):02}.")
        yield id, parent
        history, parent = [*history, said, result(call, write.text()) if call else user(write.text())], id


@pytest.mark.parametrize("rewrite", REWRITES)
def test_every_link_is_found_however_clients_rewrite_in_every_api_and_across_them(rewrite):
    traffic = Traffic()
    routes = [[api] for api in APIS] + [APIS, APIS[::-1], APIS[::2], APIS[1::2]]
    clients = [client(traffic, seed, REWRITES[rewrite], apis) for seed, apis in enumerate(routes)]
    expected = dict(interleaved(clients))
    assert traffic.parents() == expected


def mixed_traffic(seed):
    traffic, rng = Traffic(), random.Random(seed)
    clients = [client(traffic, f"{seed} {name}", how, rng.sample(APIS, 2), 6) for name, how in REWRITES.items()]
    return traffic, dict(interleaved(clients, seed)), rng


@pytest.mark.parametrize("seed", range(3))
def test_with_records_missing_a_link_leads_to_an_ancestor_or_nowhere(seed):
    traffic, expected, rng = mixed_traffic(seed)
    for id in rng.sample(sorted(expected), len(expected) // 3):
        del traffic.records[id]
    found = traffic.parents()
    for id, parent in found.items():
        ancestor = expected[id]
        while ancestor and ancestor not in found:
            ancestor = expected[ancestor]
        assert parent in (ancestor, None)
    assert any(parent and parent != expected[id] for id, parent in found.items())


def test_what_the_scanner_remembers_changes_no_layout():
    traffic, scanner = mixed_traffic(0)[0], Scanner()
    for history in ([HI, HELLO, HI], [HI, HELLO, HI, HI], [HI, HELLO, HI], [HI, HELLO], [HI, HELLO, HELLO, HI]):
        traffic.send(history, system="A long prompt. " * 100)
    for letter in "ab":  # an edit that shifts nothing
        traffic.send([HI, HELLO, user(letter), *[HELLO, HI] * 9])
    for stored in traffic.records.values():
        dialect = dialect_named(stored.fields()["api"])
        remembered, fresh = (one.scan(dialect, stored.request) for one in (scanner, Scanner()))
        assert remembered.layout == fresh.layout is not None
        assert list(remembered.groups) == list(fresh.groups)


def greet(traffic, users, order, fields=lambda number: {}, opening=HI):
    """Each user has three exchanges, of which the first is like everybody's."""

    def one_user(number):
        history, parent, write = [opening], None, Writer(number)
        for turn in range(3):
            said = assistant(write.text()) if turn else HELLO
            id = traffic.send(history, said, **fields(number))
            yield id, parent
            history, parent = [*history, said, user(write.text())], id

    everybody = [one_user(number) for number in range(users)]
    return dict(interleaved(everybody) if order == "interleaved" else itertools.chain(*everybody))


@pytest.mark.parametrize("order", ["interleaved", "in turn"])
@pytest.mark.parametrize("users", [2, 3, 10, 50])
@pytest.mark.parametrize("opening", [HI, user("Good morning, I have a question about the order that I placed.")])
def test_users_who_begin_alike_are_not_merged(users, order, opening):
    traffic = Traffic()
    expected = greet(traffic, users, order, opening=opening)
    for id, parent in traffic.parents().items():
        is_third = expected.get(expected[id]) is not None
        assert parent == expected[id] or (parent is None and not is_third)


@pytest.mark.parametrize("kept", [1, 3])
def test_nor_are_they_when_most_greetings_are_evicted(kept):
    traffic = Traffic()
    greetings = [traffic.send([HI], HELLO) for _ in range(20)]
    for number in range(20):
        traffic.send([HI, HELLO, user(f"Question {number}")], assistant(f"Answer {number}"))
    for id in greetings[:-kept]:
        del traffic.records[id]
    assert set(traffic.parents().values()) == {None}


@pytest.mark.parametrize("users", [2, 50])
@pytest.mark.parametrize(
    "fields",
    [
        lambda number: {"run_id": f"run-{number}"},
        lambda number: {"more": {"user": f"user-{number}"}},
        lambda number: {"system": f"You talk to {Writer(number).text(4)}."},
    ],
)
def test_a_run_id_or_a_user_sets_them_apart(users, fields):
    traffic = Traffic()
    expected = greet(traffic, users, "interleaved", fields)
    assert traffic.parents() == expected


def claude_code(name, session):
    return {"more": {"metadata": {"user_id": json.dumps({"device_id": name, "session_id": session})}}}


USER_FIELDS = [
    lambda name: {"more": {"user": name}},
    lambda name: {"more": {"user": "shop", "safety_identifier": name}},
    lambda name: {"more": {"metadata": {"user_id": name}}, "api": "messages"},
    lambda name: {"more": {"metadata": {"end_user_id": name}}, "api": "responses"},
    lambda name: {"more": {"labels": {"user_id": name}}, "api": "gemini"},
    lambda name: {"more": {"requestMetadata": {"userId": name}}, "api": "bedrock"},
    lambda name: {"annotations": {"user": name}},
    lambda name: {"more": {"user": name}, "run_id": "shared"},
    lambda name: claude_code(name, "one"),
]


@pytest.mark.parametrize("fields", USER_FIELDS)
@pytest.mark.parametrize("turns", [1, 2, 6])
def test_a_user_never_continues_the_same_words_of_another(fields, turns):
    traffic, write, history = Traffic(), Writer(), []
    for _ in range(turns):
        history += [user(write.text()), assistant(write.text())]
        last = traffic.send(history[:-1], history[-1], **fields("alice"))
    bobs = traffic.send([*history, user("Mine?")], assistant("Yours."), **fields("bob"))
    hers = traffic.send([*history, user("More")], assistant("Yes."), **fields("alice"))
    assert (traffic.parents()[bobs], traffic.parents()[hers]) == (None, last)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"more": {"user": "bob"}}),
        ({"more": {"user": "bob"}}, {"more": {"metadata": {"user_id": "bob"}}, "api": "messages"}),
        ({"more": {"metadata": {"user_id": 7, "turn": 1}}}, {"more": {"metadata": {"user_id": "7", "turn": 2}}}),
        (claude_code("bob", "one"), claude_code("bob", "resumed")),
    ],
)
def test_what_names_no_other_user_does_not_prevent_a_link(first, second):
    traffic = Traffic()
    opening = traffic.send([HI], HELLO, **first)
    assert traffic.parents() | {traffic.send([HI, HELLO, user("Well?")], HELLO, **second): opening} == traffic.parents()


def test_two_users_share_a_conversation_where_a_random_id_proves_it():
    traffic, call = Traffic(), Writer().call()
    first = traffic.send([HI], assistant(call=call), more={"user": "alice"})
    second = traffic.send([HI, assistant(call=call), result(call, "Found")], HELLO, more={"user": "bob"})
    assert traffic.parents()[second] == first


@pytest.mark.parametrize("has_database", [False, True])
async def test_no_store_lists_two_users_as_one_conversation(has_database, tmp_path):
    _, app = recorded(host(chat_reply(HELLO.text)), database=tmp_path / "records.db" if has_database else None)
    for name, history in (("alice", [HI]), ("bob", [HI, HELLO, HI]), ("alice", [HI, HELLO, user("Well?")])):
        await asgi_call(app, body=json.dumps(request_in("chat", history) | {"model": "m", "user": name}).encode())
    assert [one["count"] for one in (await get(app, "/conversations")).json()] == [2, 1]


def test_another_run_id_forbids_only_a_link_that_could_be_chance():
    traffic, write = Traffic(), Writer()
    traffic.send([HI], HELLO, run_id="a")
    history = [HI, HELLO, user(write.text())]
    second = traffic.send(history, assistant("Yes."), run_id="b")
    third = traffic.send([*history, assistant("Yes."), user("Thanks")], HELLO, run_id="c")
    assert list(traffic.parents().items())[1:] == [(second, None), (third, second)]


def test_replies_after_one_pattern_are_not_taken_for_each_other():
    traffic, filler = Traffic(), Writer().text(100)
    traffic.send([user("Question 1 of user 1")], assistant(f"Answer 1 for user 1. {filler}"))
    for number in (2, 20):
        asked, said = user(f"Question 1 of user {number}"), assistant(f"Answer 1 for user {number}. {filler}")
        traffic.send([asked, said, user("Go on")])
    assert set(traffic.parents().values()) == {None}


def test_two_runs_that_differ_only_in_their_call_ids_stay_apart():
    traffic, expected = Traffic(), {}
    calls = [Writer(seed).call()._replace(arguments={}) for seed in range(2)]
    histories = [
        [user("The weather?"), assistant(call=call), result(call, "Sun"), assistant("Sunny."), HI] for call in calls
    ]
    parents = [None, None]
    for end in (1, 3, 5):
        for run, history in enumerate(histories):
            id = traffic.send(history[:end], [*history, HELLO][end])
            expected[id], parents[run] = parents[run], id
    assert traffic.parents() == expected


def test_the_same_call_by_another_model_is_not_taken_for_one_that_is_evicted():
    traffic, asked, ours = Traffic(), user("The weather?"), Writer(1).call()
    theirs = ours._replace(id="toolu_01AbCdEfGh23")
    traffic.send([HI], assistant(call=Writer(2).call()))
    other = traffic.send([asked], assistant(call=theirs), model="other")
    renamed = theirs._replace(id="call_01AbCdEfGh23")
    ids = [traffic.send([asked, assistant(call=call), result(call, "Sun")]) for call in (ours, renamed)]
    assert [traffic.parents()[id] for id in ids] == [None, other]


@pytest.mark.parametrize("id", ["call_0", "functions.search:0", "call_a1B2c3D4e5F6"])
def test_an_id_that_a_server_gives_every_call_links_nothing(id):
    traffic, write = Traffic(), Writer()
    for _ in range(2):
        traffic.send([user(write.text())], assistant(call=Call(id, "search", {"query": write.text()})))
    call = Call(id, "search", {"query": write.text()})
    traffic.send([user(write.text()), assistant(call=call), result(call, "Nothing")])
    assert set(traffic.parents().values()) == {None}


@pytest.mark.parametrize(("tools", "is_linked"), [(["add"], True), (["add", "other"], False)])
def test_a_history_that_begins_with_a_short_call_links_where_all_else_is_the_same(tools, is_linked):
    traffic, call = Traffic("gemini"), Call("", "add", {"x": 1})
    first = traffic.send([user("Add")], assistant(call=call), tools=["add"])
    second = traffic.send([assistant(call=call), result(call, "1")], tools=tools)
    assert traffic.parents()[second] == (first if is_linked else None)


@pytest.mark.parametrize(
    ("question", "reply", "systems", "is_linked"),
    [
        ("first question!", "A1", ("", ""), True),
        ("wholly new", "An answer", ("S", "S"), True),
        ("wholly new", "An answer", ("", ""), False),
        ("wholly new", "A somewhat longer answer", ("", ""), True),
        ("wholly new", "Yes", ("S", "S"), False),
        ("wholly new", "An answer", ("S", "Other"), False),
    ],
)
def test_a_short_reply_to_an_edited_question_links_where_all_else_is_the_same(question, reply, systems, is_linked):
    traffic = Traffic()
    first = traffic.send([user("first question")], assistant(reply), system=systems[0])
    second = traffic.send([user(question), assistant(reply), user("second")], system=systems[1])
    assert traffic.parents()[second] == (first if is_linked else None)


@pytest.mark.parametrize("start", [[], [assistant("A1")], [user("Other"), assistant("A1")]])
def test_a_chat_of_a_few_letters_links_when_its_first_turn_is_dropped_or_edited(start):
    traffic = Traffic()
    traffic.send([user("Q1")], assistant("A1"))
    second = traffic.send([user("Q1"), assistant("A1"), user("Q2")], assistant("A2"))
    third = traffic.send([*start, user("Q2"), assistant("A2"), user("Q3")])
    assert traffic.parents()[third] == second


def test_a_signature_tells_equal_replies_apart():
    traffic = Traffic("gemini")
    asked = {"role": "user", "parts": [{"text": "Hi"}]}
    contents = [{"role": "model", "parts": [{"text": "Hello", "thoughtSignature": f"CiIBVKhc{n}"}]} for n in range(5)]
    firsts = [traffic.send([HI], HELLO, reply={"candidates": [{"content": one}]}) for one in contents]
    seconds = [traffic.send([], more={"contents": [asked, one, asked]}) for one in contents]
    assert [traffic.parents()[id] for id in seconds] == firsts


def test_a_reply_that_is_quoted_or_discarded_is_not_continued():
    traffic, write = Traffic(), Writer()
    asked, said = user(write.text()), assistant(write.text())
    traffic.send([asked], said)
    traffic.send([user(said.text)], assistant("Good."), system=said.text)
    traffic.send([asked, assistant(write.text()), user("Go on")], HELLO)
    assert set(traffic.parents().values()) == {None}


def test_a_branch_continues_the_reply_that_it_kept_and_any_choice_counts():
    traffic, write = Traffic(), Writer()
    asked, first, other = user(write.text()), assistant(write.text()), assistant(write.text())
    choices = [
        {"index": n, "message": {"role": "assistant", "content": one.text}} for n, one in enumerate([first, other])
    ]
    root = traffic.send([asked], first, reply={"choices": choices})
    branches = [traffic.send([asked, said, user(write.text())], HELLO) for said in (first, first, other)]
    assert traffic.linked().conversations() == [[root, *branches]]
    assert [traffic.parents()[id] for id in branches] == [root] * 3


def test_a_named_response_is_continued_also_when_it_was_fetched_later():
    traffic = Traffic("responses")
    first = traffic.send([HI], assistant(), reply={"id": "resp_1", "status": "queued"})
    fetches = [traffic.send([], HELLO, reply={"id": "resp_1"}, method="GET") for _ in range(2)]
    second = traffic.send([user("More")], HELLO, more={"previous_response_id": "resp_1"})
    lost = traffic.send([user("More")], HELLO, more={"previous_response_id": "resp_0"})
    assert traffic.parents() == {first: None, **dict.fromkeys([*fetches, second], first), lost: None}
    turns = [[turn.role for turn in traffic.linked().exchange(id).turns()] for id in (*fetches, second)]
    assert turns == [["assistant"], [], ["user", "assistant"]]
    assert traffic.changes(second)["prompt"] == "extended"


def test_a_wrapped_request_is_linked():
    traffic, write = Traffic("gemini"), Writer()
    history = [user(write.text()), assistant(write.text()), HI]
    for end, system in ((1, "One"), (3, "Two")):
        inner = json.loads(traffic.records.pop(traffic.send(history[:end], system=system)).request)
        id = traffic.send([], history[1], more={"contents": None, "request": inner})
    assert traffic.changes(id)["change"]["pointer"] == "/request/systemInstruction/parts/0/text"
