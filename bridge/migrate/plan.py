"""Decides what becomes of each entry: whether it moves to the bridge, or can leave it. Nothing here writes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from yarl import URL

from bridge.errors import UsageError
from bridge.migrate import entries, probe, proxies, search
from bridge.migrate.bridge_file import BridgeFile
from bridge.migrate.clients import UNKNOWN
from bridge.migrate.entries import Entry, Target
from bridge.migrate.journal import Journal
from bridge.migrate.restrictions import Restrictions
from bridge.migrate.search import ClientFile
from bridge.migrate.trees import Place, as_object, mapped, texts_in
from bridge.migrate.wrappers import StaysError
from bridge.values import keys_in, masked_address


class Options(NamedTuple):
    """As on the command line."""

    file: Path | None = None
    client: str | None = None
    port: int | None = None
    with_logins: bool = False
    force: bool = False


@dataclass
class Step:
    """One entry that may lead to an SSE server. In the end it has either a `reason` to stay, or an `after`."""

    place: Place
    before: Entry
    target: Target | None = None
    reason: str = ""
    remark: str = ""
    upstream: str = ""
    server_name: str = ""
    undecided: bool = False  # it has a `reason` only because its server has not been asked
    after: Entry | None = None

    def stay(self, reason: str) -> None:
        self.reason = reason
        self.after = None


@dataclass
class Found:
    """One client's file."""

    source: ClientFile
    steps: list[Step] = field(default_factory=list)  # of the entries that may move to the bridge
    served: list[Step] = field(default_factory=list)  # of those that use it


def _is_plainly_sse(entry: Entry) -> bool:
    return str(entry.get("type")).strip().lower() == "sse" and "url" in entry and "command" not in entry


def settled(steps: list[Step]) -> list[Step]:
    return [step for step in steps if step.after is not None]


class Plan:
    """For the file that is named, or else for all that are found, and with `recorded` for those in the journal too.

    An `offline` plan connects to nothing, since a server that takes one connection would drop its client for it.
    """

    def __init__(self, options: Options, record: Journal, *, recorded: bool = False, offline: bool = False) -> None:
        self.options = options
        self.offline = offline
        self.record = record
        self.problems: list[str] = []  # one for each file that cannot be used
        sources = [self._named(options.file)] if options.file else list(search.all_files(self.problems))
        if recorded and not options.file:
            sources += self._recorded({each.file.real for each in sources})
        self._restrictions = Restrictions(sources)
        everything = [entry for each in sources for _, entry in each.client.entries(each.file.content)]
        self.bridge = BridgeFile(options.port, record, " ".join(texts_in(everything)), offline=offline)
        self.found = [Found(source) for source in sources]
        for found in self.found:
            for step in self._steps(found.source):
                (found.served if step.upstream or entries.runs_bridge(step.before) else found.steps).append(step)

    def _named(self, path: Path) -> ClientFile:
        file = search.read(path)
        if not file.existed:
            raise UsageError(f"{path}: No such file or directory")
        earlier = [edit.client for edit in self.record.edits if edit.path == str(file.real) and edit.client]
        name = self.options.client or next(iter(earlier), None)
        source = search.identify(file, search.client_called(name) if name else None)
        if not any(source.client.entries(file.content)) and not any(source.client.strays(file.content)):
            advice = "" if name else ". If it is another client's, say so with --client NAME."
            raise UsageError(f'{path} has no entries under "{source.client.places[0]}"{advice}')
        return source

    def _recorded(self, known: set[Path]) -> Iterator[ClientFile]:
        for edit in {Path(edit.path): edit for edit in self.record.edits if Path(edit.path) not in known}.values():
            try:
                if (file := edit.file()).existed:
                    yield search.identify(file, search.client_called(edit.client) if edit.client else None)
            except UsageError as error:
                self.problems.append(str(error))

    def _steps(self, source: ClientFile) -> Iterator[Step]:
        for place, entry in source.client.entries(source.file.content):
            serving = self.bridge.serving(entry)
            step = Step(place, as_object(entry), upstream=serving or "")
            try:
                step.target = entries.target_of(source.client, entry, with_logins=self.options.with_logins)
                if entries.runs_bridge(step.before):
                    raise StaysError("it runs the bridge as a command, which follows its server")
                if step.target is None or serving == "":
                    continue
                if source.client is UNKNOWN and not serving and not _is_plainly_sse(step.before):
                    raise StaysError("its new form depends on whose file this is. Say that with --client NAME.")
                if switch := self._restrictions.switch_against(source, place):
                    raise StaysError(f"{entries.TURNED_OFF} ({switch})")
                if policy := self._restrictions.policy(source.client):
                    raise StaysError(f"{policy} allows or denies servers by their URL or command")
                if not (serving or step.target.on_stdio):
                    self.bridge.check_room_for(step.target)
                    if proxy := proxies.in_the_way(source.client, self.bridge.host):
                        raise StaysError(proxy)
            except StaysError as reason:
                step.stay(str(reason))
            except UsageError as error:
                self.give_up([step], error)
            yield step
        for place in source.client.strays(source.file.content):
            yield Step(
                place, {}, reason="it is not where this client keeps its entries. Move it by hand, or see --client."
            )

    def give_up(self, steps: list[Step], error: UsageError) -> None:
        self.problems.append(str(error))
        for step in steps:
            step.stay("there is a problem with a file, named below")

    # Onto the bridge.

    async def settle_moves(self) -> None:
        for found in self.found:
            self._leave_if_shared(found, found.steps, "machines with no bridge would get its URL")
        asked = [
            (step, step.target, probe.question_for(step.target, trusted=found.source.is_users))
            for found in self.found
            for step in found.steps
            if step.target and not step.reason
        ]
        answers = {} if self.offline else await probe.ask_all(probe.needs_bridge, (each for _, _, each in asked))
        for step, target, question in asked:
            try:
                if self.offline and target.says != "sse":
                    step.undecided = True
                    raise StaysError(f"{masked_address(target.address)} moves only if it turns out to speak just SSE")
                self._settle_move(step, target, answers.get(question, probe.Answer()))
            except StaysError as reason:
                step.stay(str(reason))

    def _leave_if_shared(self, found: Found, steps: list[Step], why: str) -> None:
        steps = [step for step in steps if not step.reason]
        if steps and not self.options.file and (shared := found.source.why_shared()):
            for step in steps:
                step.stay(f"{shared}, so {why}. To change it anyway, name it as FILE.")

    def _settle_move(self, step: Step, target: Target, answer: probe.Answer) -> None:
        if answer.offers_oauth and self.options.with_logins:
            step.target = target = entries.with_login(target, target.login or ())
        elif answer.obstacle:
            may_log_in = answer.offers_oauth and target.says == "sse"
            raise StaysError(answer.obstacle + (". --with-logins moves it." if may_log_in else ""))
        step.remark = answer.remark
        step.server_name = answer.server_name
        if not target.on_stdio:
            step.upstream = self.bridge.upstream_for(step.place[-1], target)
        step.after = target.moved(target.address if target.on_stdio else self.bridge.endpoint(step.upstream))

    # Off it again.

    async def settle_finishes(self) -> None:
        asked = []
        for found in self.found:
            # A file that `migrate` has edited held that server's URL before, though it may not have been shared then.
            was_moved = any(edit.path == str(found.source.file.real) for edit in self.record.edits)
            with_keys = [step for step in found.served if keys_in(URL(self.bridge.url_of(step.upstream)))]
            self._leave_if_shared(found, with_keys if was_moved else found.served, "others would get the server's URL")
            for step in found.served:
                step.reason = step.reason or self.bridge.why_needed(step.upstream) or ""
                if step.target and step.target.says == "sse" and not step.reason:
                    step.stay("it speaks SSE to the bridge")
                elif step.target and not step.reason:
                    question = probe.question_for(step.target, trusted=found.source.is_users)
                    asked.append((found, step, replace(question, address=self.bridge.url_of(step.upstream))))
        answers = await probe.ask_all(probe.on_streamable_http, (question for *_, question in asked))
        # What answers now may be another service. A journal may lack the old name, which /sse may still give.
        names = {move.upstream: move.server_name for move in self.record.moves if move.server_name}
        nameless = [each for _, step, each in asked if answers[each].address and step.upstream not in names]
        earlier = await probe.ask_all(probe.on_sse, nameless)
        for found, step, question in asked:
            name = names.get(step.upstream) or earlier.get(question, probe.Answer()).server_name
            self._settle_finish(step, found.source, answers[question], name)

    def _settle_finish(self, step: Step, source: ClientFile, answer: probe.Answer, old_name: str) -> None:
        assert step.target
        name = answer.server_name
        is_known = old_name == name if old_name else answer.address == self.bridge.url_of(step.upstream)
        if not answer.address:
            step.stay(answer.obstacle.replace(probe.NOT_SSE, "its server does not speak Streamable HTTP yet"))
        elif not (is_known or self.options.force):
            before = f"not {old_name!r}" if old_name else "and its old name is not known"
            step.stay(f"the server there calls itself {name!r}, {before}. If it is the same one, add --force.")
        else:
            step.remark = masked_address(answer.address)
            if step.target.is_url and source.client is not UNKNOWN:
                step.after = step.target.moved(answer.address)
            else:  # a wrapper that has stayed already speaks Streamable HTTP
                step.after = mapped(step.before, partial(self.bridge.endpoints.replaced, by=answer.address))
