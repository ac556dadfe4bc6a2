"""Shows a plan, and carries it out. Each returns whether every file could be used."""

from pathlib import Path

from bridge.errors import UsageError
from bridge.migrate import journal, search
from bridge.migrate.clients import UNKNOWN
from bridge.migrate.files import File
from bridge.migrate.journal import Edit, Move
from bridge.migrate.leaving import ReloadService
from bridge.migrate.output import entries, label, say, say_problems, short
from bridge.migrate.plan import Found, Options, Plan, Step, settled
from bridge.migrate.trees import at, mapped
from bridge.shell import command_line
from bridge.values import masked_address


async def show(options: Options) -> bool:
    plan = Plan(options, journal.load()[0], offline=True)
    await plan.settle_moves()
    _draft_all(plan)
    moves = _report(plan)
    named = [*([str(options.file)] if options.file else ()), *(["--client", options.client] if options.client else ())]
    migrate = command_line("mcp-sse-bridge", "migrate", *named)
    command = f"{migrate} --write" + " --with-logins" * options.with_logins
    command += f" --port {options.port}" if options.port else ""
    undecided = sum(step.undecided for found in plan.found for step in found.steps)
    if count := sum(len(found.served) for found in plan.found):
        say(f"The bridge has {entries(count)} already. Once a server is upgraded: {migrate} --finish")
    if moves or undecided:
        say("No server was contacted. --write tests each one marked `move` or `test`, and leaves those that fail.")
    for path in _at_old_port(plan, search.all_texts(Path(edit.path) for edit in plan.record.edits)):
        say(f"{short(path)} has entries that --write would point at port {plan.bridge.port}.")
    if plan.bridge.moves_port:
        say(f"Nothing has changed yet. To move the bridge and its entries to port {plan.bridge.port}: {command}")
    elif moves:
        say(f"Nothing has changed yet. To move {entries(moves)}: {command}")
    elif undecided:
        say(f"Nothing has changed yet. To test {entries(undecided)}: {command}")
    elif not plan.problems:
        say("Nothing to move.")
    return not plan.problems


async def write(options: Options, reload_service: ReloadService) -> bool:
    """The journal is written first and the clients' files last, so no entry ever points at nothing."""
    record, record_file = journal.load()
    found_again = options.file and record.adopt(options.file)
    plan = Plan(options, record)
    await plan.settle_moves()
    drafts = _draft_all(plan)
    record.edits += [edit for _, _, edit in drafts]
    if drafts or plan.bridge.moves_port or found_again:
        _write_own_files(plan, record_file)
    for found, text, _ in drafts:
        try:
            found.source.file.replace(text)
        except UsageError as error:
            plan.give_up(settled(found.steps), error)
    followed = _follow_port(plan) if plan.bridge.port else []
    if count := _report(plan):
        say(f"Moved {entries(count)}. Restart clients that are open. To go back: mcp-sse-bridge migrate --undo")
    elif not (plan.problems or plan.bridge.moves_port):
        say("Nothing to move.")
    if followed or plan.bridge.moves_port:
        files = (
            f", and so are the entries in {', '.join(map(short, followed))}. Restart their clients" if followed else ""
        )
        say(f"The bridge is now on port {plan.bridge.port}{files}.")
    if plan.bridge.moves_port and "" in plan.bridge.endpoints.served:
        say("Change the entries for its plain /mcp and /sse yourself: they may be meant for what has the old port.")
    for command in dict.fromkeys(_login_commands(plan)):
        say(f"Log in once: {command}")
    if plan.bridge.moves_port or any(move.upstream for move in record.moves):
        # A reload cannot move a service that is serving to another port, and `service install` does.
        if reload_service() and plan.bridge.has_listener():
            say("The service has been reloaded.")
        else:
            say("One thing is left: `mcp-sse-bridge service install`, or start or restart `mcp-sse-bridge` yourself.")
    return not plan.problems


def _draft_all(plan: Plan) -> list[tuple[Found, str, Edit]]:
    """The new text of each file that changes, and the means to take that back."""
    drafts = []
    for found in plan.found:
        file = found.source.file
        if steps := settled(found.steps):
            try:
                file.check_writable()
                text, hunks = file.edited({step.place: step.after for step in steps})
            except UsageError as error:
                plan.give_up(steps, error)
                continue
            client = "" if found.source.guessed else found.source.client.id
            moves = [_move(plan, step) for step in steps]
            drafts.append((found, text, Edit(str(file.real), file.is_toml, moves, hunks, client)))
    used = {move.upstream for _, _, edit in drafts for move in edit.moves}
    plan.bridge.tables = {name: table for name, table in plan.bridge.tables.items() if name in used}
    return drafts


def _move(plan: Plan, step: Step) -> Move:
    assert step.target and step.after
    endpoint = step.upstream and plan.bridge.endpoint(step.upstream)
    return Move(step.place, step.before, step.after, step.upstream, endpoint, step.target.address, step.server_name)


def _write_own_files(plan: Plan, record_file: File) -> None:
    bridge = plan.bridge
    record = plan.record
    text, _ = bridge.file.edited(bridge.changes())
    if text != bridge.file.text:
        bridge.file.check_writable()
    if bridge.tables and not record.upstreams:
        record.bridge_text = bridge.file.text if bridge.file.existed else None
        record.bridge_port = None if bridge.old_port else bridge.port
    record.bridge_port = record.bridge_port and bridge.port
    record.old_ports += [bridge.old_port] if bridge.old_port and bridge.moves_port else []
    for name, table in bridge.tables.items():
        present = at(bridge.file.content, ("upstreams", name))
        if present is None or record.wrote(name, present):
            record.upstreams[name] = table["url"]
            record.tables[name] = table
    journal.save(record, record_file)
    bridge.file.replace(text)


def _at_old_port(plan: Plan, texts: dict[Path, str]) -> list[Path]:
    port = plan.bridge.port
    return [path for path, text in texts.items() if port and plan.bridge.endpoints.at_port(text, port) != text]


def _follow_port(plan: Plan) -> list[Path]:
    """Points the entries that are at an earlier port of the bridge's at its present one. Returns their files.

    The journal names the earlier port for as long as some file may have it.
    """
    endpoints = plan.bridge.endpoints
    port = plan.bridge.port
    record, record_file = journal.load()
    texts = search.all_texts(Path(edit.path) for edit in record.edits)
    changed = []
    problems_before = len(plan.problems)
    for path in _at_old_port(plan, texts):
        try:
            file = File(path, as_text=True)
            file.replace(endpoints.at_port(file.text, port))
            changed.append(path)
        except UsageError as error:
            plan.problems.append(f"{error}. Its entries still have the bridge's old port.")
            del texts[path]
    for edit in record.edits:
        if Path(edit.path) in texts:
            edit.hunks = [(old, endpoints.at_port(new, port)) for old, new in edit.hunks]
            for move in edit.moves:
                move.endpoint = endpoints.at_port(move.endpoint, port)
                move.after = mapped(move.after, lambda text: endpoints.at_port(text, port))
        elif record.old_ports and not Path(edit.path).exists():
            plan.problems.append(
                f"{edit.path} is missing. If it has moved, name it as FILE. "
                f"If it is gone for good: mcp-sse-bridge migrate {command_line(edit.path)} --undo --force"
            )
    if len(plan.problems) == problems_before:
        record.old_ports = []
    if record_file.existed:
        journal.save(record, record_file)
    return changed


def _login_commands(plan: Plan) -> list[str]:
    steps = [step for found in plan.found for step in settled(found.steps)]
    return [
        command_line(
            "mcp-sse-bridge", "login", step.upstream or masked_address(step.target.address), *step.target.login
        )
        for step in steps
        if step.target and step.target.login is not None
    ]


def _report(plan: Plan) -> int:
    """Returns the number of entries that move."""
    for found in plan.found:
        client, file, _, guessed = found.source
        say(f"{client.name}: {short(file.path)}" + ("" if found.steps else ": nothing to move"))
        if guessed:
            form = "Claude Code" if client is UNKNOWN else client.name
            say(f"  note   this assumes the form that {form} has. --client NAME says whose the file is.")
        for step in found.steps:
            if step.after is None:
                word = "test" if step.undecided else "leave" if plan.offline else "left"
                say(f"  {word:5}  {label(step.place)}: {step.reason}")
            else:
                say(f"  {'move' if plan.offline else 'moved':5}  {label(step.place)}: {_described(plan, step)}")
    for name, path in () if plan.options.file else search.unread_files():
        say(f"{name}: {short(path)}: it mentions SSE or a wrapper, but `migrate` cannot edit it. Move that by hand.")
    if not (plan.found or plan.problems):
        say("Found no client's file, for this user or in this folder.")
    count = sum(len(settled(found.steps)) for found in plan.found)
    if count and plan.bridge.tables:
        say(f"The bridge: {short(plan.bridge.file.path)}")
        say(f"  serves {', '.join(plan.bridge.tables)} on port {plan.bridge.port}")
    say()
    say_problems(plan.problems)
    return count


def _described(plan: Plan, step: Step) -> str:
    """Without the query and the headers' values."""
    target = step.target
    assert target and step.after
    remarks = [step.remark] if step.remark else []
    if "command" in step.before:
        remarks.append("keeps its wrapper" if "command" in step.after and step.upstream else "without its wrapper")
    remarks += ["the bridge hides its ignored tools"] * bool(target.hidden)
    remarks += ["the bridge logs in"] * (target.login is not None)
    destination = plan.bridge.endpoint(step.upstream) if step.upstream else "mcp-sse-bridge stdio"
    move = f"{masked_address(target.address)}{'?***' * bool(target.query)} -> {destination}"
    return f"{move} ({'; '.join(remarks)})" if remarks else move
