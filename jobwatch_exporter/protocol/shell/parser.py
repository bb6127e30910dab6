"""Parse one line of POSIX shell, with the bash extensions that are common in crontabs."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from jobwatch_exporter.protocol.shell.lexer import ShellVariables, Token, Word, expand_token, tokenize_line

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*\+?=", re.A)
LOOP_KEYWORDS = ("for", "while", "until")
CLOSING_TOKENS = frozenset({"then", "elif", "else", "fi", "do", "done", "esac", "}", ")", ";;", ";&"})
_MAX_DEPTH = 30
_END_TOKEN = Token("end", "", 0, 0)


class ShellSyntaxError(ValueError):
    """The line cannot be parsed. The message quotes only shell syntax, because the line may contain a secret."""


@dataclass
class ShellCommand:
    """A simple or compound command, with its offsets in the line."""

    start: int
    end: int = 0
    text: str = ""
    keyword: str = ""  # the opening token of a compound command, such as `if`, `(` or `[[`
    assignments: list[Word] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)  # for `case`, the word that is matched
    redirections: list[str] = field(default_factory=list)
    # For `if`: each condition followed by its branch, then the `else` branch, if any.
    bodies: list[list["ShellPipeline"]] = field(default_factory=list)

    @cached_property
    def program(self) -> str:
        """The keyword of a compound command, or the basename of a simple command's program."""
        return self.keyword or (self.words[0].value.rpartition("/")[2] if self.words else "")

    @cached_property
    def first_words(self) -> str:
        """The program and up to three arguments, joined by spaces."""
        return " ".join([self.program, *(word.value for word in self.words[1:4])])

    @property
    def has_bash_redirection(self) -> bool:
        """Whether the command uses `&>`. dash parses `job &> log` as running `job` in the background."""
        return any(text.startswith("&>") for text in self.redirections)


@dataclass(slots=True)
class ShellPipeline:
    """A pipeline and the operators around it. Pipelines joined by `&&` and `||` form an AND-OR list."""

    preceding_operator: str  # `&&`, `||`, or empty at the start of an AND-OR list
    commands: list[ShellCommand]
    is_negated: bool
    start: int
    end: int
    following_operator: str = ""  # `&&`, `||`, `;`, `&` or empty


def parse_shell(line: str, variables: ShellVariables) -> list[ShellPipeline]:
    """Return the top-level pipelines of `line`, with `variables` expanded. Raise ShellSyntaxError if it is invalid."""
    parser = _Parser(line, variables)
    pipelines = parser.parse_pipelines()
    parser.expect_token("")
    return pipelines


class _Parser:
    """A recursive-descent parser. `_tokens` is a stack with the next token last."""

    def __init__(self, line: str, variables: ShellVariables) -> None:
        self._line = line
        self._variables = variables
        self._tokens = [_END_TOKEN, *(token for token in reversed(tokenize_line(line)) if token.kind != "comment")]
        self._last_token_end = 0
        self._depth = 0

    def parse_pipelines(self) -> list[ShellPipeline]:
        """Parse pipelines up to a closing token or the end of the line."""
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise ShellSyntaxError(f"commands are nested more than {_MAX_DEPTH} levels deep")
        pipelines: list[ShellPipeline] = []
        preceding_operator = ""
        while preceding_operator or not (self._next_token is _END_TOKEN or self._next_token.text in CLOSING_TOKENS):
            start, is_negated = self._next_token.start, bool(self._accept_token("!"))
            commands = [self._parse_command()]
            while self._accept_token("|", "|&"):
                commands.append(self._parse_command())
            pipelines.append(ShellPipeline(preceding_operator, commands, is_negated, start, self._last_token_end))
            following_operator = pipelines[-1].following_operator = self._accept_token("&&", "||", ";", "&")
            preceding_operator = following_operator if following_operator in ("&&", "||") else ""
            if not following_operator:
                break
        self._depth -= 1
        return pipelines

    def expect_token(self, text: str) -> None:
        """Consume the token `text`, or raise ShellSyntaxError. An empty `text` expects the end of the line."""
        if self._next_token.text != text:
            raise self._build_error(text)
        self._consume_token()

    @property
    def _next_token(self) -> Token:
        return self._tokens[-1]

    def _consume_token(self) -> Token:
        token = self._tokens.pop() if len(self._tokens) > 1 else _END_TOKEN
        self._last_token_end = token.end or self._last_token_end
        return token

    def _accept_token(self, *texts: str) -> str:
        """Consume and return the next token's text if it is one of `texts`. Otherwise return ""."""
        return self._consume_token().text if self._tokens[-1].text in texts else ""

    def _build_error(self, expected: str = "") -> ShellSyntaxError:
        kind, text, _, _ = self._next_token
        if kind == "unterminated":
            return ShellSyntaxError(f"{text[: 2 if text[0] == '$' else 1]} is never closed")
        if kind == "end":
            return ShellSyntaxError(f"`{expected}` is missing" if expected else "unexpected end of line")
        token_description = f"`{text}`" if kind == "operator" or text in CLOSING_TOKENS else "word"
        return ShellSyntaxError(f"unexpected {token_description}")

    def _parse_command(self) -> ShellCommand:
        first_token = self._next_token
        command = ShellCommand(first_token.start)
        if first_token.kind == "arithmetic":
            command.keyword = self._consume_token().text[:2]
        elif keyword := self._accept_token("(", "{", "[[", "if", "case", *LOOP_KEYWORDS):
            command.keyword = keyword
            self._parse_compound_command(command)
        elif first_token.kind in ("word", "redirection") and first_token.text not in CLOSING_TOKENS:
            self._parse_simple_command(command)
        else:
            raise self._build_error()
        while self._next_token.kind == "redirection":
            command.redirections.append(self._consume_token().text)
        command.end, command.text = self._last_token_end, self._line[first_token.start : self._last_token_end]
        return command

    def _parse_simple_command(self, command: ShellCommand) -> None:
        while self._tokens[-1].kind in ("word", "redirection"):
            token = self._consume_token()
            if token.kind == "redirection":
                command.redirections.append(token.text)
            elif not command.words and ASSIGNMENT.match(token.text):
                command.assignments += expand_token(token, {})
            else:
                command.words += expand_token(token, self._variables)

    def _parse_compound_command(self, command: ShellCommand) -> None:
        def parse_body(*closing_tokens: str) -> str:
            command.bodies.append(self.parse_pipelines())
            if closing_token := self._accept_token(*closing_tokens):
                return closing_token
            raise self._build_error(closing_tokens[-1])

        match command.keyword:
            case "(" | "{":
                parse_body(")" if command.keyword == "(" else "}")
            case "[[":
                self._consume_until("]]")
            case "if":
                closing_token = "elif"
                while closing_token == "elif":
                    parse_body("then")
                    closing_token = parse_body("elif", "else", "fi")
                if closing_token == "else":
                    parse_body("fi")
            case "case":
                command.words = self._consume_until("in")
                closing_token = ""
                while closing_token != "esac" and not self._accept_token("esac"):
                    self._consume_until(")")
                    closing_token = parse_body(";;", ";&", "esac")
            case "for":
                self._consume_until("do")
                parse_body("done")
            case _:
                parse_body("do")
                parse_body("done")

    def _consume_until(self, text: str) -> list[Word]:
        """Consume tokens through `text`, and return the words before it."""
        words = []
        while self._next_token.text != text and self._next_token.kind not in ("end", "unterminated"):
            words += expand_token(self._consume_token(), self._variables)
        self.expect_token(text)
        return words
