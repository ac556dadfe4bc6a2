"""Takes entries off the bridge: back to what they were, or straight to a server that has been upgraded.

The clients' files are written first and the journal last, and an upstream stays for as long as a file may need it.
So whenever this stops, each server's address is still somewhere. Each returns whether every file could be used.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bridge.errors import UsageError
from bridge.migrate import journal, search
from bridge.migrate.endpoints import Endpoints
from bridge.migrate.files import File
from bridge.migrate.journal import Edit, Journal, Move
from bridge.migrate.output import entries, label, say, say_problems, short
from bridge.migrate.plan import Options, Plan, settled
from bridge.migrate.trees import Place, as_object, at
from bridge.places import user_file
from bridge.shell import command_line
from bridge.values import masked_address

# Has the user's service read its settings again. Returns False if none runs.
ReloadService = Callable[[], bool]


async def undo(options: Options, reload_service: ReloadService) -> bool:
    record, record_file = journal.load()
    endpoints = record.endpoints()
    chosen = _chosen(record, options.file)
    if not chosen and (options.file or not record.upstreams):
        say("Nothing to undo.")
        return True
    problems: list[str] = []
    reported: set[tuple[str, Place]] = set()
    for edit in reversed(chosen):
        try:
            problems += _restore(edit, endpoints, reported)
        except UsageError as error:
            problems.append(str(error))
    return _tidy_up(record, record_file, chosen, problems, reload_service, forget_missing=options.force)


async def finish(options: Options, reload_service: ReloadService) -> bool:
    record, record_file = journal.load()
    chosen = _chosen(record, options.file)
    plan = Plan(options, record, recorded=True)
    await plan.settle_finishes()
    for found in plan.found:
        file = found.source.file
        try:
            if steps := settled(found.served):
                file.replace(file.edited({step.place: step.after for step in steps})[0])
        except UsageError as error:
            plan.give_up(steps, error)
        if found.served:
            say(f"{found.source.client.name}: {short(file.path)}")
        for step in found.served:
            what = f"direct {label(step.place)}: {step.remark}"
            say(f"  {what}" if step.after else f"  stays  {label(step.place)}: {step.reason}")
    count = sum(len(settled(found.served)) for found in plan.found)
    say(f"Finished {entries(count)}. Restart clients that are open." if count else "Nothing to finish.")
    finished = {step.upstream for found in plan.found for step in settled(found.served)}
    return _tidy_up(record, record_file, chosen, plan.problems, reload_service, only=finished)


def _chosen(record: Journal, named: Path | None) -> list[Edit]:
    if named:
        record.adopt(named)
    return [edit for edit in record.edits if named is None or edit.path == os.path.realpath(named)]


def _restore(edit: Edit, endpoints: Endpoints, reported: set[tuple[str, Place]]) -> list[str]:
    """Returns why some moves cannot be taken back."""
    file = edit.file()
    if not file.existed:
        return []
    now = {move.place: as_object(at(file.content, move.place)) for move in edit.moves}
    held = [move for move in edit.moves if move.holds(now[move.place], endpoints)]
    stuck = [move for move in held if move.would_lose(now[move.place], endpoints)]
    file.replace(edit.reversed_in(file, [move for move in held if move not in stuck]))
    lines = []
    problems = []
    for move in edit.moves:
        name = label(move.place)
        is_news = (edit.path, move.place) not in reported
        reported.add((edit.path, move.place))
        if move in held and move not in stuck:
            lines.append(f"  restored  {name}")
        elif is_news and move in stuck:
            problems.append(
                f"{short(file.path)}: {name} was edited after it moved, and going back would lose that. "
                f"Put it back by hand, and run this again. The old entry is in {short(journal.path())}."
            )
        elif is_news:
            lines.append(f"  left      {name}: it does not point at the bridge")
    for line in [short(file.path), *lines] if lines else ():
        say(line)
    return problems


def _tidy_up(
    record: Journal,
    record_file: File,
    chosen: list[Edit],
    problems: list[str],
    reload_service: ReloadService,
    *,
    forget_missing: bool = False,
    only: set[str] | None = None,
) -> bool:
    """Forgets the chosen moves that no longer hold, and removes the upstreams that nothing uses.

    With `only`, it touches no other upstreams, and it is no news that entries still use the bridge.
    """
    quiet = only is not None
    endpoints = record.endpoints()
    spared = set() if only is None else {move.upstream for move in record.moves}.union(record.upstreams) - only
    texts = search.all_texts(Path(edit.path) for edit in record.edits)
    used = {path: endpoints.names_in(text) for path, text in texts.items()}
    for edit in chosen:
        path = Path(edit.path)
        if path in used:  # an entry may have been renamed, so any mention of its upstream counts
            edit.moves = [
                move
                for move in edit.moves
                if move.upstream in spared
                or (move.upstream in used[path] if move.upstream else _runs(edit, move, endpoints))
            ]
        elif forget_missing and not path.exists():
            for move in edit.moves:
                say(f"forgot {label(move.place)} of {short(path)}, whose server is {record.address_of(move)}")
            edit.moves = []
        elif not path.exists():
            problems.append(
                f"{short(path)} is missing, so its entries are kept. If it has moved, name it as FILE. "
                f"If it is gone for good: mcp-sse-bridge migrate {command_line(edit.path)} --undo --force"
            )
    record.edits = [edit for edit in record.edits if edit.moves]
    recorded = {(Path(edit.path), move.upstream) for edit in record.edits for move in edit.moves}
    for path, names in used.items():
        for name in sorted(names & record.upstreams.keys()):
            if not quiet and ((path, name) not in recorded or any(edit.path == str(path) for edit in chosen)):
                say(f"kept the upstream {name}, which {short(path)} still uses")
            if (path, name) not in recorded:  # a copy, which may be out of sight next time
                record.disown(name)
    unused = sorted(record.upstreams.keys() - {move.upstream for move in record.moves} - spared)
    try:
        serves = _remove_upstreams(record, unused)
    except UsageError as error:
        problems.append(str(error))
        serves = True
    record.old_ports = record.old_ports if serves or record.edits else []
    journal.save(record, record_file)
    say_problems(problems)
    if unused and not serves:  # a bridge refuses to reload a file without an upstream
        say("The bridge has no upstream left. Stop it, or remove its service: mcp-sse-bridge service uninstall")
    elif serves and (unused or not quiet):
        by_hand = "The bridge still has upstreams. If you run `mcp-sse-bridge` yourself, restart it."
        say("The service has been reloaded." if reload_service() else by_hand)
    return not problems


def _runs(edit: Edit, move: Move, endpoints: Endpoints) -> bool:
    """For an entry on `stdio`. It has its server's address itself, so only its old form is at stake."""
    try:
        return move.holds(as_object(at(edit.file().content, move.place)), endpoints)
    except UsageError:
        return True


def _remove_upstreams(record: Journal, names: list[str]) -> bool:
    """Returns whether the bridge has any left. An edited table stays, since it may hold the only copy of a key."""
    file = File(user_file(), is_toml=True)
    present = [name for name in names if at(file.content, ("upstreams", name)) is not None]
    ours = [name for name in present if _is_unedited(file, record, name)]
    changes: dict[Place, Any] = {("upstreams", name): None for name in ours}
    others = set(file.content.get("upstreams", ())) - set(ours)
    serves = bool(file.content.get("url") or file.content.get("command") or others)
    if changes:
        if not serves and record.bridge_port and file.content.get("port") == record.bridge_port:
            changes[("port",)] = None
        text, _ = file.edited(changes)
        as_before = text.split() == (record.bridge_text or "").split()
        file.replace(record.bridge_text if as_before else text)
        removed = ", ".join(f"{name} ({masked_address(record.upstreams[name])})" for name in ours)
        say(f"removed from {short(file.path)}: {removed}")
    for name in names:
        if name in present and name not in ours:
            say(f"kept the upstream {name} in {short(file.path)}, since you have edited its table")
        record.disown(name)
    return serves


def _is_unedited(file: File, record: Journal, name: str) -> bool:
    """A comment at the end of one of the table's lines would go with it, so that is an edit too."""
    place = ("upstreams", name)
    has_comment = file.edited({place: None})[0].count("#") < file.text.count("#")
    return record.wrote(name, as_object(at(file.content, place))) and not has_comment
