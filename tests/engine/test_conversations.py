"""Cache verdicts on a real cache."""

RULES = "You are a careful assistant who answers in a few words and never guesses. " * 2
STORY = "Anna keeps bees, sells honey at the market on Fridays, and lives by the river."


def test_a_clock_and_an_edit_cost_the_cache_and_are_named(smol):
    history = []

    def ask(question, hour):
        history.append({"role": "user", "content": question})
        # Under a provider's model name, whose minimum and marks do not hold here.
        body = {"model": "claude-sonnet-4-5", "system": f"{hour}:00 is the time. {RULES}", "messages": history}
        history.append({"role": "assistant", "content": smol.answer("/v1/messages", max_tokens=6, **body)["content"]})
        return smol.last_record()["id"]

    ids = [ask(f"{STORY} Where does she live?", 10), ask("What does she sell?", 10), ask("On which day?", 21)]
    history[0]["content"] = "Now: " + history[0]["content"]
    ids += [ask("What does she keep?", 21), ask("What is her name?", 21)]

    exchanges = smol.http.get(f"/engines/requests/conversations/{ids[0]}").json()["exchanges"]
    assert [one["id"] for one in exchanges] == ids
    assert [(one["prompt"], one["cache"]["verdict"], one["cache"]["reason"]) for one in exchanges[1:]] == [
        ("extended", "hit", None),
        ("changed", "miss", "The system prompt changed: it has a clock or a date in it."),
        ("changed", "partial", "An earlier turn was edited."),
        ("extended", "hit", None),
    ]
    expected = [one["cache"]["expected_tokens"] for one in exchanges[1:]]
    assert expected == [one["tokens"]["input"] for one in exchanges[:-1]]
