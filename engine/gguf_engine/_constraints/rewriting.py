"""Writes a grammar anew for the same texts, so that llama.cpp has fewer ways to read them.

Each rule becomes a deterministic automaton, with a rule for each state. The rules that it uses are written into it.
What cannot be is kept as one symbol: a recursive rule, a token, or a repetition with a large count. That removes all
ambiguity from a grammar without these, and merges the common beginnings of alternatives in any other.
"""

from collections.abc import Iterator

from gguf_engine._constraints.grammars import Element, Rule
from gguf_engine._constraints.machine import Budget, Characters, Machine, Stack, merged

LARGEST_WRITTEN_OUT = 8


def rewrite(rules: dict[str, Rule]) -> str:
    """Raises `TooIntricate` where there would be too many states."""
    recursive = _recursive(rules)
    names = {name: "root" if name == "root" else f"r{number}" for number, name in enumerate(rules)}
    called: dict[str, str] = {}

    def kept(element: Element) -> str | None:
        counted = any(max(repeat.least, repeat.most or 0) > LARGEST_WRITTEN_OUT for repeat in element.repeats)
        if not (counted or element.text.startswith(("<", "!")) or element.rule in recursive):
            return None
        text = (names[element.rule] if element.rule else element.text) + "".join(map(str, element.repeats))
        if element.rule:
            called[text] = element.rule
        return text

    machine = Machine(rules, Budget(), LARGEST_WRITTEN_OUT, kept)
    needed, lines = ["root"], list[str]()
    for name in needed:
        used: list[str] = []
        lines += _automaton(machine, machine.numbers[name], names[name], used)
        needed += dict.fromkeys(called[text] for text in used if text in called and called[text] not in needed)
    return "\n".join(lines)


def _automaton(machine: Machine, rule: int, name: str, used: list[str]) -> Iterator[str]:
    def state_of(stacks: list[Stack]) -> frozenset[Stack]:
        opened = [one for stack in stacks for one in machine.open(stack)]
        machine.spend(4 + len(opened))
        return frozenset(opened)

    def name_of(state: frozenset[Stack]) -> str:
        if state not in names:
            names[state] = f"{name}-{len(states)}"
            states.append(state)
        return names[state]

    states = [state_of([(start,) for start in machine.starts[rule]])]
    names = {frozenset[Stack]({()}): "", states[0]: name}
    for state in states:
        following: dict[object, list[Stack]] = {}
        for stack in sorted(filter(None, state)):
            following.setdefault(machine.code[stack[-1]], []).append(machine.after(stack))
        classes = dict(enumerate(symbol for symbol in following if isinstance(symbol, tuple)))
        reached = [stacks for symbol, stacks in following.items() if isinstance(symbol, tuple)]
        targets: dict[str, list[tuple[int, int]]] = {}
        for members, characters in machine.divide(classes).items():
            target = name_of(state_of([stack for member in members for stack in reached[member]]))
            targets.setdefault(target, []).extend(characters)
        alternatives = [f"{_written(merged(ranges))} {target}" for target, ranges in targets.items()]
        for symbol, stacks in following.items():
            if isinstance(symbol, str):
                used.append(symbol)
                alternatives.append(f"{symbol} {name_of(state_of(stacks))}")
        # A state with no way on names a rule that does not exist, as the original did.
        yield f"{names[state]} ::= " + (" | ".join(alternatives + ['""'] * (() in state)) or "undefined")


def _written(characters: Characters) -> str:
    return "[" + "".join(f"\\U{low:08X}" + f"-\\U{high:08X}" * (high > low) for low, high in characters) + "]"


def _recursive(rules: dict[str, Rule]) -> set[str]:
    """Enough of the named rules that no rule leads back to itself through the others alone."""
    uses = {name: [e.rule for sequence in rule.alternatives for e in sequence] for name, rule in rules.items()}
    recursive, visited, path = set(), {"root"}, {"root": iter(uses["root"])}
    while path:
        for used in path[next(reversed(path))]:
            if used in path:
                recursive.add(used)
            elif used in rules and used not in visited:
                visited.add(used)
                path[used] = iter(uses[used])
                break
        else:
            path.popitem()
    return recursive
