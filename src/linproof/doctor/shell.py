"""The commands of a shell script, split as the shell would split them. Nothing is run or looked up."""

import re
from typing import NamedTuple

_SUBSTITUTION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)|\$\{[^}\n]{0,200}+\}|`[^`]*+`"
_PIECE = re.compile(
    rf"""\$'(?:\\.|[^'\\])*+'|'[^']*+'|"(?:\\.|{_SUBSTITUTION}|[^"\\])*+"|\\.|{_SUBSTITUTION}|[^ \t\n;&|()<>]""", re.S
)
_TOKEN = re.compile(
    r"(?P<blank>[ \t]++|\\\n|#[^\n]*+)"
    r"""|(?P<document><<-?[ \t]*+(?P<quote>['"\\]?)(?P<mark>[\w-]++)['"]?)"""
    r"|(?P<redirect>[0-9&]?[<>]++&?)"
    r"|(?P<end>&&|\|\||[;&|()\n])"
    rf"|(?P<word>(?:{_PIECE.pattern})++)",
    re.S,
)
_VARIABLE = re.compile(r"\\.|\$\{?([A-Za-z_]\w*)|\$\(\(([^)]{0,200})", re.S)
_OPENING = {"if", "for", "while", "until", "case", "{"}
_CLOSING = {"fi", "done", "esac", "}"}
_LEADING = {"if", "while", "until", "then", "do", "else", "elif", "!", "{"}


class Word(NamedTuple):
    # Without its quotes, and as it was written.
    text: str
    raw: str
    line: int
    # The variables that this shell expands in it.
    expands: tuple[str, ...] = ()
    unclosed: bool = False


class Command(NamedTuple):
    words: tuple[Word, ...]
    # What ends it: `;`, `&&`, a newline and so on.
    end: str
    # Inside a condition, a loop or a function: it may run once, often or never.
    nested: bool

    @property
    def line(self) -> int:
        return self.words[0].line

    @property
    def raw(self) -> str:
        return " ".join(word.raw for word in self.words)


class HereDocument(NamedTuple):
    line: int
    text: str
    expands: tuple[str, ...]


def _expanded(text: str) -> list[str]:
    """In arithmetic a name needs no dollar."""
    return [name for match in _VARIABLE.findall(text) for name in re.findall(r"[A-Za-z_]\w*", " ".join(match))]


def _word(raw: str, line: int) -> Word:
    pieces, texts = _PIECE.findall(raw), []
    for piece in pieces:
        if piece[0] == "'" or piece.startswith("$'"):
            texts.append(piece.removeprefix("$")[1:-1])
        elif piece[0] == '"':
            texts.append(re.sub(r'\\(?:([$"\\`])|\n)', r"\1", piece[1:-1]))
        else:
            texts.append(piece.removeprefix("\\").removesuffix("\n"))
    expands = _expanded("".join(" " if piece[0] == "'" else piece for piece in pieces))
    return Word("".join(texts), raw, line, tuple(expands), "'" in pieces or '"' in pieces)


def split_script(text: str, line: int = 1) -> tuple[list[Command], list[HereDocument]]:
    commands: list[Command] = []
    documents: list[HereDocument] = []
    words: list[Word] = []
    awaited: list[re.Match[str]] = []
    text, at, depth, redirected = text + "\n\n", 0, 0, False
    while token := _TOKEN.match(text, at):
        at = token.end()
        if token["word"] and not redirected:
            words.append(_word(token["word"], line))
        elif token["document"]:
            awaited.append(token)
        elif token["end"] and words:
            while words and words[0].raw in _LEADING:
                depth += words.pop(0).raw in _OPENING
            if words:
                opens = words[0].raw in _OPENING or (words[0].raw == "function" and words[-1].raw == "{")
                depth = max(depth + opens - (words[0].raw in _CLOSING), 0)
                commands.append(Command(tuple(words), token["end"], depth > 0))
            words = []
        redirected = bool(token["redirect"] or (redirected and token["blank"]))
        line += token[0].count("\n")
        while token["end"] == "\n" and awaited:
            opening = awaited.pop(0)
            closing = re.compile(rf"^[ \t]*+{opening['mark']}[ \t]*+$|\Z", re.M).search(text, at)
            assert closing
            body, at = text[at : closing.start()], closing.end()
            documents.append(HereDocument(line, body, () if opening["quote"] else tuple(_expanded(body))))
            line += body.count("\n")
    return commands, documents
