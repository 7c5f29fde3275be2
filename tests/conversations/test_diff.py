"""Which lines, words and tools a change marks, and the turns' places in their request."""

import itertools
import json
import random

import pytest

from asgi_recorder._apis.turns import to_plain
from asgi_recorder._conversations.text_diff import changed_lines, differences
from asgi_recorder._record.record import Stored
from asgi_recorder._record.turns import turns_of
from tests.conversations.support import APIS, Traffic, assistant, user
from tests.conversations.test_changes import AFTER, BEFORE, SAID, two_turns

RULES = [f"Rule {number}: answer in the language of the question." for number in range(2000)]


def diff(before, after, api="messages", **more):
    return two_turns(api, first={"system": before, **more}, system=after, **more)[0]["change"]["diff"]


def marks(found):
    signs = {"removed": "-", "added": "+"}
    return [signs[line["kind"]] + text for line in found["lines"] for text, is_marked in line["text"] if is_marked]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("at", [0, 700, 2000])
def test_an_inserted_line_alone_is_marked(api, at):
    before, after = "\n".join(RULES), "\n".join([*RULES[:at], "Rule 7b: be kind.", *RULES[at:]])
    assert (marks(found := diff(before, after, api)), found["complete"]) == (["+Rule 7b: be kind."], True)
    assert marks(diff(after, before, api)) == ["-Rule 7b: be kind."]
    assert [line["text"][0][0] for line in found["lines"] if line["kind"] == "same"] == RULES[max(at - 1, 0) : at + 1]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("Be brief.", "Be  brief.", ["+ "]),
        ("Be brief", "Be brief ", ["+ "]),
        ("Be brief", "Be\tbrief", ["- ", "+\t"]),
        ("Be brief", "Be\xa0brief", ["- ", "+\xa0"]),
        ("Be brief", "Be\nbrief", ["- ", "+\n"]),
        ("Be brief", "Be brief\n", ["+\n"]),
        ("a\nb", "a\r\nb", ["+\r"]),
        ("if a:\n  b", "if a:\n    b", ["-  ", "+    "]),
        ("今日は晴れです。", "今日は曇りです。", ["-晴れ", "+曇り"]),
        ("วันนี้ร้อน", "วันนั้นร้อน", ["-นี้", "+นั้น"]),
        ("आज मौसम अच्छा है", "आज मौसम बुरा है", ["-अच्छा ", "+बुरा "]),
        ("Ask 👩\u200d💻 first", "Ask 👩\u200d🔬 first", ["-👩\u200d💻 ", "+👩\u200d🔬 "]),
    ],
)
def test_white_space_is_marked_by_itself_and_each_script_by_its_own_units(before, after, expected):
    assert marks(diff(before, after)) == expected


def test_edits_far_apart_are_each_marked_in_lines_and_in_one_long_line():
    edited = [*RULES[:5], "New.", *RULES[5:1900], RULES[1900].replace("language", "style"), *RULES[1901:]]
    assert marks(diff("\n".join(RULES), "\n".join(edited))) == ["+New.", "-language ", "+style "]
    found = diff(" ".join(RULES), " ".join(edited))
    assert [mark[0] + mark[1:].strip() for mark in marks(found)] == ["-language", "+New.", "+style"]
    assert found["complete"] and len(json.dumps(found)) < 1000


def test_a_block_that_is_put_into_a_system_prompt_is_marked_alone():
    before, after = ([{"type": "text", "text": text} for text in texts] for texts in (RULES[:2], ["New", *RULES[:2]]))
    assert marks(diff(before, after)) == ["+New"]


def test_where_a_text_was_cut_is_no_difference():
    before, after = ("\n".join(lines)[:3000] + "...[truncated 9 chars] end" for lines in (RULES, ["New", *RULES]))
    found = diff(before, after, truncated=True)
    assert (marks(found), found["complete"]) == (["+New"], False)


@pytest.mark.parametrize("api", APIS)
def test_tools_are_named(api):
    change = two_turns(api, tools=["write", "search"])[0]["change"]
    assert change["tools"] == {"added": ["write"], "removed": ["read"], "changed": []}
    assert marks(change["diff"]) == ["+write", "-read"]


def test_a_redefined_tool_is_named():
    old, new = ({"tools": [{"name": "a"}, {"name": "b", "description": text}]} for text in ("Reads it", "Sorts it"))
    change = two_turns(first={"more": old}, more=new)[0]["change"]
    assert (change["tools"]["changed"], marks(change["diff"])) == (["b"], ["-Reads ", "+Sorts "])


def test_the_words_give_both_texts_back_and_the_lines_are_as_few_as_can_be():
    rng = random.Random(0)
    for _ in range(400):
        before, after = ("".join(rng.choices(["a", "b ", " ", "\n", "日", "."], k=rng.randrange(20))) for _ in "ab")
        pairs = differences(before, after)
        assert ["".join(pair[side] for pair in pairs) for side in (0, 1)] == [before, after]
        lines, _ = changed_lines(before, after)
        assert any(is_marked for line in lines for _, is_marked in line.text) == (before != after)

        old, new = (rng.choices("abc", k=rng.randrange(1, 12)) for _ in "ab")
        common = [[0] * (len(new) + 1) for _ in range(len(old) + 1)]
        for x, y in itertools.product(range(len(old)), range(len(new))):
            common[x + 1][y + 1] = max(common[x][y] + (old[x] == new[y]), common[x][y + 1], common[x + 1][y])
        kinds = [line.kind for line in changed_lines("\n".join(old), "\n".join(new), by_words=False)[0]]
        assert kinds.count("removed") + kinds.count("added") == len(old) + len(new) - 2 * common[-1][-1]


@pytest.mark.parametrize("items", [["a\n", "b\n"], ["a ", "b "], ["a. ", "b. "], ["日", "本"]])
def test_huge_texts_that_differ_everywhere_give_a_small_answer_that_says_so(items):
    rng = random.Random(0)
    lines, is_whole = changed_lines(*("".join(rng.choices(items, k=200_000)) for _ in "ab"))
    assert lines and not is_whole and len(json.dumps(lines)) < 50_000


def places(turns):
    return [(turn.role, *to_plain(turn.place).values()) for turn in turns if turn.place]


@pytest.mark.parametrize(
    ("api", "key", "items"),
    [
        ("chat", "messages", [(0, 1), (1, 1), (2, 1), (3, 1), (4, 1), (5, 1)]),
        ("ollama", "messages", [(0, 1), (1, 1), (2, 1), (3, 1), (4, 1), (5, 1)]),
        ("messages", "messages", [(0, 1), (1, 1), (2, 1), (3, 1), (4, 1)]),
        ("bedrock", "messages", [(0, 1), (1, 1), (2, 1), (3, 1), (4, 1)]),
        ("gemini", "contents", [(0, 1), (1, 1), (2, 1), (3, 1), (4, 1)]),
        ("responses", "input", [(0, 1), (1, 3), (4, 1), (5, 1), (6, 1)]),
    ],
)
def test_turns_have_the_requests_own_index_alone_and_in_a_conversation(api, key, items):
    traffic = Traffic(api)
    traffic.send(BEFORE, SAID, system="Be brief")
    id = traffic.send(AFTER, assistant("Rain."), system="Be brief")
    whole = places(turns_of(traffic.records[id].to_record()))
    assert [place[1:] for place in whole] == [(key, *item) for item in items]
    assert places(traffic.linked().exchange(id).turns()) == whole[-1:]


def test_items_that_the_recorder_left_out_still_count():
    traffic = Traffic("messages")
    traffic.send([user("Long ago"), assistant("Yes"), *BEFORE], SAID)
    id = traffic.send([user("Long ago"), assistant("Yes"), *AFTER], assistant("Rain."))
    record = traffic.records[id].to_record()
    request = json.loads(record.request)
    request["messages"][1:2] = ["...[truncated 55 items]"]
    record.request, record.truncated = json.dumps(request), True
    traffic.records[id] = Stored.from_record(record)
    assert (
        places(turns_of(record))[-1] == places(traffic.linked().exchange(id).turns())[-1] == ("user", "messages", 60, 1)
    )
