"""Client programs that need something of their own. A name enters here only with a test that runs the program."""

from typing import NamedTuple

from bridge.wire import rawjson
from bridge.wire.message import Message


class Program(NamedTuple):
    # It can do both eras but keeps no cookies, so only a session gives it a connection of its own.
    needs_session: bool = False
    # It reports an error for an event that has an id and no data.
    chokes_on_priming: bool = False
    # It cancels an elicitation whose schema has a top-level `title`, which Python servers write.
    chokes_on_form_title: bool = False


_KNOWN = {
    "claude-code": Program(needs_session=True),
    "codex-mcp-client": Program(needs_session=True, chokes_on_form_title=True),
    "ai-sdk-mcp-client": Program(needs_session=True, chokes_on_priming=True),
}
ORDINARY = Program()


def named(client_name: str) -> Program:
    """By `clientInfo.name`."""
    return _KNOWN.get(client_name, ORDINARY)


def encode_question(program: Program, question: Message, question_id: int) -> bytes:
    if program.chokes_on_form_title and question.method == "elicitation/create":
        schema = rawjson.members_or_none(question.params.get("requestedSchema"))
        if schema.pop("title", None) is not None:
            return question.encode(id=question_id, params={**question.params, "requestedSchema": schema})
    return question.encode(id=question_id)
