"""One page that loads and runs nothing. Recorded text reaches it only through `_line` and `_block`, never in a tag."""

import base64
import hashlib
from html import escape
from importlib.resources import files

from asgi_recorder._apis.turns import Media
from asgi_recorder._exports import figures
from asgi_recorder._exports.context import KINDS
from asgi_recorder._exports.conversation import Outline
from asgi_recorder._exports.differences import INCOMPLETE, Difference, sign_of
from asgi_recorder._exports.entries import Entries, Entry, Heading, Problem
from asgi_recorder._exports.figures import Facts, plural
from asgi_recorder._exports.findings import Finding
from asgi_recorder._exports.html_media import place_for
from asgi_recorder._exports.printable import one_line, printable
from asgi_recorder._exports.run import RunOutline
from asgi_recorder._exports.timeline import Bar
from asgi_recorder._exports.transcript import Section, transcript
from asgi_recorder._record.media import with_inline
from asgi_recorder._record.record import Stored
from asgi_recorder._record.turns import turns_of
from asgi_recorder._wire.media import MARKER

_STYLE = (files("asgi_recorder._exports") / "page.css").read_text("utf-8")
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; img-src data:; media-src data:; "
    "base-uri 'none'; form-action 'none'"
)
HEAD = f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Recorded model traffic</title>
<style>{_STYLE}</style>
</head>
<body>
<main>
""".encode()
TAIL = b"</main>\n</body>\n</html>\n"

_ROLES = ("user", "assistant", "system", "tool", "error")
_PROBLEM_CLASSES = {Problem.ERROR: "bad", Problem.FAILED_TOOL: "bad", Problem.CACHE_MISS: "warn"}
_BADGES = {Problem.ERROR: "error", Problem.FAILED_TOOL: "failed tool", Problem.CACHE_MISS: "cache miss"}
_MAX_UNFOLDED_LINES = 14
_CHARS_A_LINE = 100
_MIN_CHART_BARS = 3
_CHART_HEIGHT = 1000
_LEAST_BAR = 0.004
_MAX_INDENT = 4


def section(stored: Stored, cause: Stored | None, base_url: str) -> bytes:
    record = stored.to_record()
    facts = figures.overview(record, cause)
    blocks = [f"<h1>Exchange {_line(record.id, 'code')}</h1>", _facts(facts, "totals")]
    turns = with_inline(turns_of(record, with_settings=True), stored, has_whole_request=True)
    for heading, parts in transcript(record, turns).items():
        blocks += [f"<h2>{heading}</h2>", *map(_part, parts)]
    return "\n".join(("<article>", *blocks, "</article>\n")).encode()


def opening(outline: Outline) -> bytes:
    problems = []
    for problem, numbers in outline.problems().items():
        links = " ".join(f'<a href="#{_anchor(outline, number)}">{number}</a>' for number in numbers)
        places = f"<dd>in {plural('exchange', len(numbers))} {links}</dd>"
        problems.append(f'<div class="{_PROBLEM_CLASSES[problem]}"><dt>{problem.value}</dt>{places}</div>')
    blocks = [
        "<header>",
        f"<h1>Conversation {_line(outline.id, 'code')}</h1>",
        _facts(outline.facts(), "totals", more_rows="".join(problems)),
        _chart(outline),
        "</header>\n",
    ]
    return "\n".join(blocks).encode()


def run_opening(outline: RunOutline) -> bytes:
    blocks = ["<header>", f"<h1>Run {_line(outline.id, 'code')}</h1>", _facts(outline.facts(), "totals")]
    blocks += [_heading(request, "h2") for request in outline.requests()]
    if findings := [_finding(outline, finding) for finding in outline.findings()]:
        blocks += ["<h2>Findings</h2>", '<dl class="totals findings">', *findings, "</dl>"]
    blocks += ["<h2>Context</h2>", _line(outline.context_in_words(), "p"), _context(outline), _context_chart(outline)]
    bars = [_bar(outline, bar) for bar in outline.timeline()]
    return "\n".join([*blocks, "<h2>Timeline</h2>", '<ol class="timeline">', *bars, "</ol>", "</header>\n"]).encode()


def exchange(outline: Entries, entry: Entry) -> bytes:
    anchor = _anchor(outline, outline.numbers[entry.id])
    badges = "".join(f' <b class="{_PROBLEM_CLASSES[problem]}">{_BADGES[problem]}</b>' for problem in entry.problems)
    blocks = [
        *([f"<header>{_heading(entry.heading, 'h1')}</header>"] if entry.heading else []),
        f'<section id="{anchor}">',
        f'<h2><a href="#{anchor}">{entry.title}</a> {_line(entry.id, "code")}{badges}</h2>',
        _facts(entry.facts, "facts"),
    ]
    if entry.difference:
        blocks.append(_difference(entry.difference))
    return "\n".join([*blocks, *map(_part, entry.sections), "</section>\n"]).encode()


def _heading(heading: Heading, tag: str) -> str:
    return f"<{tag}>{heading.title} {_line(heading.id, 'code')}</{tag}>{_facts(heading.facts, 'totals')}"


def _finding(outline: RunOutline, finding: Finding) -> str:
    link = f' <a href="#{_anchor(outline, finding.number)}">See exchange {finding.number}</a>' if finding.number else ""
    words = _line(f"{finding.message} {finding.waste}".strip(), "span")
    return f'<div class="warn">{_line(finding.kind, "dt")}<dd>{words}{link}</dd></div>'


def _context(outline: RunOutline) -> str:
    rows = []
    for share in outline.context_shares():
        classes = _kind_class(share.kind) + " depth-1" * share.is_tool
        bar = f'<svg aria-hidden="true"><rect width="{share.share:.2%}" height="100%"/></svg>'
        numbers = f"<span>{share.tokens:,}</span>{_line(share.percent, 'span')}"
        rows.append(
            f'<li class="{classes}"><p>{_line(share.name, "i" if share.is_tool else "b")}</p>{bar}{numbers}</li>'
        )
    return f'<ol class="parts">{"".join(rows)}</ol>' if rows else ""


def _context_chart(outline: RunOutline) -> str:
    """A bar for each call's prompt, with its kinds stacked in the order in which a prompt has them."""
    calls = outline.context_of_calls()
    largest = max((sum(call.values()) for call in calls), default=0)
    if len(calls) < _MIN_CHART_BARS or not largest:
        return ""
    paths, legend, bases = [], [], [0] * len(calls)
    for kind, name in KINDS.items():
        heights = [call.get(kind, 0) * _CHART_HEIGHT // largest for call in calls]
        if any(heights):
            paths.append(_path(_kind_class(kind), heights, bases))
            legend.append(f'<span class="{_kind_class(kind)}">{name.lower()}</span>')
            bases = [base + height for base, height in zip(bases, heights, strict=True)]
    caption = f"Each call's prompt, up to {largest:,} tokens: {' '.join(legend)}"
    return _figure(len(calls), "".join(paths), caption)


def _kind_class(kind: str) -> str:
    return f"of-{kind}" if kind in KINDS else "of-other"


def _bar(outline: RunOutline, bar: Bar) -> str:
    """The policy allows no `style` attribute, so a bar is a picture."""
    kind = bar.label if bar.number is None else f'<a href="#{_anchor(outline, bar.number)}">{bar.label}</a>'
    width = max(bar.share, _LEAST_BAR)
    shape = f'<rect x="{min(bar.offset, 1 - width):.2%}" width="{width:.2%}" height="100%"/>'
    classes = f"{bar.kind} depth-{min(bar.depth, _MAX_INDENT)}" + " bad" * bar.has_failed
    name = f"<p>{kind} {_line(bar.name, 'b')} {_line(', '.join(bar.notes), 'i')}</p>"
    numbers = "".join(_line(text, "span") for text in (bar.start, bar.duration, bar.cost))
    return f'<li class="{classes}">{name}<svg aria-hidden="true">{shape}</svg>{numbers}</li>'


def _anchor(outline: Entries, number: int) -> str:
    """A page may have several conversations. An id from a file is recorded text, so only its hash is in a tag."""
    return f"c{hashlib.sha256(outline.id.encode()).hexdigest()[:8]}-{number}"


def _chart(outline: Outline) -> str:
    """A bar for each exchange's input, with the cached part below the rest."""
    largest = max((tokens["input"] or 0 for tokens in outline.tokens), default=0)
    if len(outline.tokens) < _MIN_CHART_BARS or not largest:
        return ""

    def bars(name: str) -> str:
        heights = [min(tokens[name] or 0, largest) * _CHART_HEIGHT // largest for tokens in outline.tokens]
        return _path(name, heights, [0] * len(heights))

    caption = f"Input tokens of each exchange, up to {largest:,}"
    if any(tokens["cached"] is not None for tokens in outline.tokens):
        caption += ': <span class="cached">cached</span> <span class="input">not cached</span>'
    return _figure(len(outline.tokens), bars("input") + bars("cached"), caption)


def _path(css_class: str, heights: list[int], bases: list[int]) -> str:
    bars = enumerate(zip(heights, bases, strict=True))
    shapes = (f"M{x}.1 {_CHART_HEIGHT - base}v-{height}h.8v{height}z" for x, (height, base) in bars if height)
    return f'<path class="{css_class}" d="{"".join(shapes)}"/>'


def _figure(bars: int, paths: str, caption: str) -> str:
    box = f'viewBox="0 0 {bars} {_CHART_HEIGHT}" preserveAspectRatio="none"'
    return f'<figure><svg {box} aria-hidden="true">{paths}</svg><figcaption>{caption}</figcaption></figure>'


def _facts(facts: Facts, css_class: str, more_rows: str = "") -> str:
    rows = "".join(f"<div><dt>{name}</dt>{_line(value, 'dd')}</div>" for name, value in facts)
    return f'<dl class="{css_class}">{rows}{more_rows}</dl>'


def _difference(difference: Difference) -> str:
    rows = []
    for line in difference.lines:
        sign = sign_of(line)
        tag = "del" if sign == "-" else "ins"
        text = "".join(_line(text, tag if is_marked else "span") for text, is_marked in line.text)
        rows.append(f"<div><dt>{sign}</dt><dd>{text}</dd></div>")
    note = "" if difference.is_complete else f'<p class="facts">{INCOMPLETE}</p>'
    return f'<dl class="difference">{"".join(rows)}</dl>{note}'


def _part(part: Section) -> str:
    role = part.role.partition(" ")[0]
    is_long = part.text.count("\n") + len(part.text) // _CHARS_A_LINE > _MAX_UNFOLDED_LINES
    classes = {
        "turn": True,
        role if role in _ROLES else "other": True,
        "bad": part.has_failed,
        "thought": part.detail == "reasoning",
        "code": part.is_json or part.is_of_tool,
        "long": is_long and not (part.media and part.media.inline),
    }
    names = " ".join(name for name, applies in classes.items() if applies)
    detail = f" {_line(part.detail, 'span')}" if part.detail else ""
    detail += f" {_line(part.place, 'code')}" if part.place else ""
    unfold = f"<details><summary>All {len(part.text):,} characters</summary></details>" if is_long else ""
    body = _media(part.media, part.text) if part.media and part.media.inline else _block(part.text) + unfold
    return f'<div class="{names}"><h3>{_line(part.role, "b")}{detail}</h3>{body}</div>'


def _media(media: Media, text: str) -> str:
    """Its place, what is said of it, such as a name or a transcript, and the JSON that it stood in."""
    assert media.inline
    facts = [fact for fact in media.description.split(" · ") if fact != media.inline.type and not MARKER.search(fact)]
    said = " · ".join(facts)
    block = f"<details><summary>As the record has it</summary>{_block(text)}</details>"
    return place_for(media.inline) + (_block(said) if said else "") + block * (text not in (said, media.inline.type))


def _line(text: str, tag: str) -> str:
    return f"<{tag}>{escape(one_line(text), quote=False)}</{tag}>"


def _block(text: str) -> str:
    """A browser drops the first line break of a `pre`."""
    return f"<pre>\n{escape(printable(text), quote=False)}</pre>"
