"""What changed on a turn, the cache's verdict, and its reason."""

import json

import pytest

from asgi_recorder._record.record import Stored
from tests.conversations.support import APIS, Traffic, Writer, assistant, result, user

WRITE = Writer()
CALL = WRITE.call()
BEFORE = [user(WRITE.text()), assistant("Let me look.", CALL, "I should search."), result(CALL, "It is 20 °C in Rome.")]
SAID = assistant(WRITE.text())
AFTER = [*BEFORE, SAID, user("And tomorrow?")]
SETUP = {"system": "The time is 10:00. You are terse.", "tools": ["search", "read"]}
MARK = {"cache_control": {"type": "ephemeral"}}
CLAUDE, UNEXPLAINED = "claude-sonnet-4-5", "Nothing that we can see explains it."


def two_turns(api="messages", history=AFTER, first=(), pause=0, **second):
    """The changes of the second, which by default finds none of the first one's 5,000 tokens, and its request."""
    traffic = Traffic(api)
    traffic.send(BEFORE, SAID, **SETUP | {"tokens": (5000, 0, 5000)} | dict(first))
    traffic.now += pause
    id = traffic.send(history, assistant("Rain."), **SETUP | {"tokens": (5100, 0)} | second)
    return traffic.changes(id), json.loads(traffic.records[id].request)


def at(value, pointer):
    for step in pointer.split("/")[1:]:
        value = value[int(step)] if isinstance(value, list) else value[step]
    return value


def edited(index, **change):
    return [*AFTER[:index], AFTER[index]._replace(**change), *AFTER[index + 1 :]]


def test_the_whole_answer():
    assert two_turns(system="The time is 10:01. You are terse.")[0] == {
        "previous_id": "r-1",
        "prompt": "changed",
        "change": {
            "part": "system",
            "pointer": "/system",
            "offset": 16,
            "before": "The time is 10:00. You are terse.",
            "after": "The time is 10:01. You are terse.",
            "diff": {
                "lines": [
                    {"kind": kind, "text": [["The time is 10:", False], [minute, True], [". You are terse.", False]]}
                    for kind, minute in (("removed", "00"), ("added", "01"))
                ],
                "complete": True,
            },
            "tools": None,
        },
        "cache": {
            "verdict": "miss",
            "cached_tokens": 0,
            "expected_tokens": 5000,
            "reason": "The system prompt changed: it has a clock or a date in it.",
        },
        "added": {"turns": 1, "tokens": 100},
    }


CAUSES = {
    "clock": ({"system": "The time is 11:00. You are terse."}, "system", "has a clock or a date"),
    "system": ({"system": "The time is 10:00. You are wordy."}, "system", "The system prompt changed."),
    "tools reordered": ({"tools": ["read", "search"]}, "tools", "The tools were reordered."),
    "tool added": ({"tools": ["search", "read", "write"]}, "tools", "added or removed"),
    "tool removed": ({"tools": ["search"]}, "tools", "added or removed"),
    "tools before system": ({"tools": ["read", "search"], "system": "Other"}, "tools", "reordered"),
    "model before all": ({"model": "other", "tools": [], "system": "Other"}, "model", "The model changed."),
    "question edited": ({"history": edited(0, text="Ünïcode 🙂 first")}, "messages", "An earlier turn was edited."),
    "result edited": ({"history": edited(2, text="It is 20 °C in Oslo.")}, "messages", "a tool result, was edited"),
    "reasoning dropped": ({"history": edited(1, thought="")}, "messages", "reasoning of an earlier turn was dropped"),
    "trimmed": ({"history": AFTER[3:]}, "messages", "trimmed or compacted"),
    "compacted": ({"history": [user("In short: warm."), *AFTER[3:]]}, "messages", "trimmed or compacted"),
    "cache setting": ({"more": {"tool_choice": "none"}}, "settings", "The setting tool_choice changed."),
    "other setting": ({"more": {"temperature": 0.5}}, "settings", UNEXPLAINED),
}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("cause", CAUSES)
def test_a_change_is_found_and_named_in_every_api(api, cause):
    second, part, reason = CAUSES[cause]
    changes, request = two_turns(api, **second)
    change = changes["change"]
    assert (changes["previous_id"], changes["prompt"], change["part"]) == ("r-1", "changed", part)
    assert reason in changes["cache"]["reason"]
    assert change["before"] != change["after"]
    value, offset = at(request, change["pointer"]), change["offset"]
    if offset is not None:
        assert value[max(0, offset - 40) :].startswith(change["after"])
    if cause in ("clock", "system", "result edited"):
        assert offset == {"clock": 13, "system": 27, "result edited": 15}[cause]


@pytest.mark.parametrize("api", APIS)
def test_with_no_change_nothing_is_blamed(api):
    changes, _ = two_turns(api, more={"stream": True, "user": "u"}, pause=86_400)
    assert (changes["prompt"], changes["change"], changes["cache"]["reason"]) == ("extended", None, UNEXPLAINED)


def test_another_api_is_named():
    assert "another API" in two_turns("responses", first={"api": "chat"})[0]["cache"]["reason"]


def test_reordered_keys_of_a_schema_are_a_change():
    tools = [[{"name": "t", "input_schema": dict.fromkeys(keys, 1)}] for keys in ("ab", "ba")]
    changes, _ = two_turns(first={"more": {"tools": tools[0]}}, more={"tools": tools[1]})
    assert (changes["change"]["pointer"], changes["change"]["after"]) == ("/tools/0/input_schema", '{"b":1,"a":1}')
    assert "definition" in changes["cache"]["reason"]


@pytest.mark.parametrize(
    ("api", "marked"),
    [
        ("messages", lambda text: [{"type": "text", "text": text, **MARK}]),
        ("chat", lambda text: [{"type": "text", "text": text, **MARK}]),
        ("bedrock", lambda text: [{"text": text}, {"cachePoint": {"type": "default"}}]),
    ],
)
def test_a_moved_mark_and_a_string_for_a_block_are_no_change(api, marked):
    traffic, asked = Traffic(api), BEFORE[0].text
    traffic.send([], SAID, more={"messages": [{"role": "user", "content": marked(asked)}]})
    turns = [("user", asked), ("assistant", SAID.text), ("user", marked("More"))]
    id = traffic.send([], more={"messages": [{"content": content, "role": role} for role, content in turns]})
    assert traffic.changes(id)["prompt"] == "extended"


@pytest.mark.parametrize(("reply", "prompt"), [({}, "extended"), ({"timings": {}}, "changed")])
def test_claude_codes_billing_block_is_a_change_only_for_a_local_engine(reply, prompt):
    systems = [[{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {n}", "Rules")] for n in "ab"]
    first, second = ({"model": CLAUDE, "reply": reply, "more": {"system": system}} for system in systems)
    assert two_turns(first=first, **second)[0]["prompt"] == prompt


def test_a_retry_is_repeated_and_adds_nothing():
    traffic = Traffic()
    first = traffic.send(BEFORE, SAID)
    failed, again = traffic.send(AFTER), traffic.send(AFTER, assistant("Rain."))
    fallback = traffic.send(AFTER, assistant("Snow."), model="other")
    found = [traffic.changes(id) for id in (first, failed, again, fallback)]
    assert [(one["previous_id"], one["prompt"], one["added"]["turns"]) for one in found] == [
        (None, "first", 3),
        (first, "extended", 1),
        (first, "repeated", 0),
        (first, "changed", 0),
    ]
    roles = [[turn.role for turn in traffic.linked().exchange(id).turns()] for id in (failed, again)]
    assert roles == [["user", "error"], ["assistant"]]
    assert traffic.linked().totals([first, failed, again])["errors"] == 1


def test_against_an_unrelated_exchange_all_is_new_and_nothing_unread_is_called_extended():
    traffic = Traffic()
    one, other = traffic.send(AFTER, SAID), traffic.send([user("A"), assistant("B"), user("C")], SAID)
    assert traffic.linked().exchange(other, against=one).changes()["added"]["turns"] == 3
    ids = [traffic.send([], more={"input": text}) for text in "aab"]
    for id in ids:
        traffic.records[id] = Stored(traffic.records[id].fields() | {"api": "embeddings"}, traffic.records[id].request)
    found = [traffic.linked().exchange(id, against=ids[0]).changes()["prompt"] for id in ids[1:]]
    assert found == ["repeated", "changed"]


def test_a_compaction_does_not_bring_the_users_turns_again():
    traffic = Traffic("responses")
    traffic.send(BEFORE, SAID)
    output = [{"role": "user", "content": BEFORE[0].text}, {"type": "compaction", "id": "cmp_1"}]
    id = traffic.send(AFTER, SAID, reply={"output": output})
    assert [turn.role for turn in traffic.linked().exchange(id).turns()] == ["user", "assistant"]


def test_a_summary_and_what_a_client_added_to_a_reply_are_new_turns():
    traffic = Traffic()
    traffic.send(BEFORE, SAID)
    id = traffic.send([user("In short"), assistant(SAID.text + "\nObservation: 1"), user("Next")], assistant("Fine"))
    texts = [part.text for turn in traffic.linked().exchange(id).turns() for part in turn.parts]
    assert texts == ["In short", "Observation: 1", "Next", "Fine"]


@pytest.mark.parametrize(
    ("cached", "verdict"),
    [(None, "unknown"), (0, "miss"), (5, "miss"), (900, "partial"), (4500, "partial"), (4864, "hit"), (5090, "hit")],
)
def test_the_verdict_is_from_the_servers_counts(cached, verdict):
    cache = two_turns(tokens=(5100, cached), system="Changed")[0]["cache"]
    assert (cache["verdict"], cache["cached_tokens"]) == (verdict, cached)
    assert (cache["reason"] is not None) == (verdict in ("miss", "partial"))


HOUR_MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
MARKED_SYSTEM = {"system": [{"type": "text", "text": "Rules", **MARK}]}


@pytest.mark.parametrize(
    ("model", "more", "tokens", "pause", "reason"),
    [
        (CLAUDE, MARK, (5000, 0, 5000), 290, UNEXPLAINED),
        (
            CLAUDE,
            MARK,
            (5000, 0, 5000),
            419,
            "expired: 7 minutes passed since the previous request, and its lifetime is 5",
        ),
        (CLAUDE, HOUR_MARK, (5000, 0, 5000), 419, UNEXPLAINED),
        (CLAUDE, HOUR_MARK, (5000, 0, 5000), 4000, "its lifetime is 60 minutes"),
        ("gpt-4o", {}, (5000, 0), 600, "may have expired"),
        (
            "gpt-4o",
            {},
            (5000, 0),
            9000,
            "expired: 3 hours passed since the previous request, and its lifetime is at most",
        ),
        ("gemini-2.5-pro", {}, (5000, 0), 9000, UNEXPLAINED),
        (CLAUDE, MARK, (900, 0, 0), 0, "had 900 tokens, under the minimum of 1,024"),
        ("claude-haiku-4-5", MARK, (4000, 0, 0), 0, "under the minimum of 4,096"),
        ("claude-haiku-4-5", MARK, (4000, 0, 4000), 0, UNEXPLAINED),
        ("gpt-4o", {}, (900, 0), 0, "under the minimum of 1,024"),
        ("unheard-of", {}, (900, 0), 0, UNEXPLAINED),
        (CLAUDE, {}, (5000, 0, 0), 0, "The request has no cache mark"),
        ("gpt-4o", {}, (5000, 0), 0, UNEXPLAINED),
    ],
)
def test_the_providers_rules_explain_a_miss_only_on_evidence(model, more, tokens, pause, reason):
    def reason_with(reply):
        both = {"model": model, "more": more, "reply": reply}
        return two_turns(first=both | {"tokens": tokens}, pause=pause, **both)[0]["cache"]["reason"]

    assert reason in reason_with({})
    assert reason_with({"timings": {"cache_n": 0}}) == UNEXPLAINED  # a local engine under that name


def test_a_mark_that_the_previous_request_lacked_is_named():
    changes, _ = two_turns(first={"model": CLAUDE, "tokens": (5000, 0, 0)}, model=CLAUDE, more=MARK)
    assert changes["cache"]["reason"].startswith("The previous request had no cache mark, so")
    both = {"model": CLAUDE, "more": MARKED_SYSTEM}
    changes, _ = two_turns(first=both | {"tokens": (5000, 0, 2000)}, tokens=(5100, 2000), **both)
    assert changes["cache"]["verdict"] == "partial"
    assert "no cache mark on its last message" in changes["cache"]["reason"]


def test_a_branch_that_used_the_cache_meanwhile_keeps_it_from_expiring():
    traffic, sent = Traffic("messages", CLAUDE), {"more": MARK, "tokens": (5000, 0, 5000)}
    traffic.send(BEFORE, SAID, **sent)
    for question in ("One", "Two"):
        traffic.now += 200
        id = traffic.send([*BEFORE, SAID, user(question)], assistant("Fine"), **sent)
    assert traffic.changes(id)["cache"]["reason"] == UNEXPLAINED


def test_the_providers_own_word_is_passed_on():
    changes, _ = two_turns(reply={"diagnostics": {"cache_miss_reason": {"type": "tools_changed"}}})
    assert changes["cache"]["reason"] == "The provider gives the cause as tools_changed."


@pytest.mark.parametrize(("size", "misses"), [(900, 0), (5000, 1)])
def test_a_first_prompt_and_one_under_the_minimum_do_not_count_as_misses(size, misses):
    traffic = Traffic("chat", "gpt-4o")
    ids = [traffic.send(history, SAID, tokens=(size, 0)) for history in (BEFORE, AFTER)]
    exchanges = [traffic.linked().exchange(id).to_json() for id in ids]
    assert [(one["cache"]["verdict"], one["missed"]) for one in exchanges] == [("miss", False), ("miss", bool(misses))]
    assert traffic.linked().totals(ids)["misses"] == misses
