"""A checkpoint folder, which grows with each call that has new seeds or settings.

A call declares the batches that it adds, as cohorts. A later call starts again each cohort that has one of its runs,
just as it was declared, to see that it is still the same. Each run then goes on from the latest file that holds it.
"""

import contextlib
import functools
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fnunsup import tree
from fnunsup.train.backends import turns
from fnunsup.train.distributed.group import ProcessGroup
from fnunsup.train.engine import setup
from fnunsup.train.engine.configs import Config, same, value_keys
from fnunsup.train.engine.options import Options
from fnunsup.train.engine.run_batch import RunBatch, as_index, inputs_of
from fnunsup.train.engine.sources import Sources, grouped
from fnunsup.train.engine.step import BatchedAlgorithm
from fnunsup.train.engine.streams import Stream
from fnunsup.train.results.record import digest, versions
from fnunsup.train.storage import checkpoints, files, identity, lock
from fnunsup.train.storage.saving import storable


class Cohort(NamedTuple):
    """A batch of runs, as the call that first asked for them declared it."""

    configs: list[Config]
    places: list[int]  # the number of each run among all those of the folder
    inputs: list[dict[str, str] | None]  # hashes of each run's data
    grid: list[str]
    plain: bool  # whether its configs hold their very values, and not the names of objects
    settings: dict[str, Any]
    facts: dict[str, Any]
    algorithm: str
    versions: dict[str, str]


class Folder:
    """As one call sees it. The call is to start `chunks`, and to train the batches that `opened` gives."""

    def __init__(self, path: Path, chunks: Sequence[RunBatch], most: int | None, group: ProcessGroup) -> None:
        self._path, self._group, self._asked, self._most = path, group, chunks, most
        self._owners = {index: chunk for chunk in chunks for index in chunk.configs}
        configs = [self._owners[index].configs[index] for index in range(len(self._owners))]
        self._named = _named(configs, storable(configs))
        self._calls, saved = group.exchange(None if group.rank else self._read())[0]  # type: ignore[misc]
        self._cohorts = [Cohort(**own) for own in saved]
        self._check_names()

        # A saved run that this call does not ask for gets an index after its own.
        extras = [config for cohort in self._cohorts for config in cohort.configs]
        keys = value_keys([*self._named, *extras], self._named[0])
        known = {key: index for index, key in reversed(list(enumerate(keys)))}
        indices = (known[key] for key in keys[len(configs) :])
        self._indices = [list(itertools.islice(indices, len(cohort.configs))) for cohort in self._cohorts]
        self._configs = [*configs, *extras]
        self._met = [number for number, own in enumerate(self._indices) if any(i in self._owners for i in own)]
        saved_indices = {index for number in self._met for index in self._indices[number]}
        self._new = [
            chunk.take(rows) for chunk in chunks if (rows := chunk.among(chunk.configs.keys() - saved_indices))
        ]
        self._files: dict[int, list[tuple[checkpoints.Position, str]]] = {}  # the names of those that hold each run
        self._where: dict[int, tuple[int, int]] = {}  # each run's cohort, and its row in that

    @functools.cached_property
    def chunks(self) -> list[RunBatch]:
        met = [(number, self._owners[min(self._indices[number])]) for number in self._met]
        return [*(self._as_declared(number, like) for number, like in met), *self._new]

    @contextlib.contextmanager
    def opened(self, started: Sequence[RunBatch], sources: Sources) -> Iterator[list[RunBatch]]:
        """Hold the folder for this call, unless it would train a saved run differently or another is at work."""
        by_first = {next(iter(batch.configs)): batch for batch in started}
        for number in self._met:
            batch = by_first.pop(self._indices[number][0])
            self._check(number, batch, sources, [options for _, options in self._asked_of(batch)])
        if self._cohorts and not self._met:
            self._check_without_common_runs(started[0], sources)
        with contextlib.ExitStack() as stack:
            new = [self._declare(batch, sources) for batch in by_first.values()]
            self._where = {index: (n, row) for n, own in enumerate(self._indices) for row, index in enumerate(own)}
            if self._group.rank == 0:
                self._path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock.held(self._path))
                self._take_stock(new)
            self._files = self._group.exchange(self._files)[0]
            if not _call_file(self._path, 0).exists():
                raise ValueError(
                    f"`checkpoint` {self._path} must be one folder that all ranks see, on a shared file system"
                )
            batches = [replace(own.take(rows), options=x) for own in started for rows, x in self._asked_of(own)]
            del started, by_first
            yield batches

    def furthest(self, index: int, first: int, until: int) -> str | None:
        """The name of the latest file that holds a run at one of the steps after `first`, up to `until`."""
        fitting = [(at, name) for at, name in self._files.get(index, ()) if (first or -1) < at.step <= until]
        return max(fitting)[1] if fitting else None

    def checkpoint(
        self, batch: RunBatch, until: int, records: list[dict[str, Any]], stream: Stream | None
    ) -> checkpoints.Checkpoint:
        """For training these runs up to step `until`. A rung keeps its own file, as a later call may need it."""
        (number, *_), rows = zip(*sorted(self._where[index] for index in batch.configs), strict=True)
        name, rung = f"cohort-{number}-{rows[0]}-{rows[-1] + 1}", until < batch.options.steps and until
        if rung or len(rows) <= rows[-1] - rows[0]:
            name += "-" + _short_hash(rows, rung)
        configs = {self._place(index): self._named[index] for index in batch.configs}
        return checkpoints.Checkpoint(self._path / f"{name}.safetensors", configs, records, until, self._covers, stream)

    def note_pruned(self, indices: Collection[int], rung: int) -> None:
        """For `load`. A later call ranks the runs again, and may let them go on."""
        places = sorted(map(self._place, indices))
        if places and self._group.rank == 0:
            path = self._path / f"pruned-{rung}-{_short_hash(places)}.safetensors"
            if not path.exists():
                files.write(path, "pruned", {"step": rung, "places": places})

    # What the folder holds

    def _read(self) -> tuple[int, list[dict[str, Any]]]:
        """The number of calls that have added to the folder, and their cohorts."""
        paths = list(itertools.takewhile(Path.exists, (_call_file(self._path, n) for n in itertools.count())))
        cohorts = []
        for path in paths:
            call = checkpoints.part(path, "call")
            with files.blaming(path):
                own = self._of_format_1(call) if "runs" in call else [Cohort(**own) for own in call["cohorts"]]
            cohorts += [cohort._asdict() for cohort in own]
        for path in self._path.glob("cohort-*.safetensors"):
            if int(path.stem.split("-")[1]) >= len(cohorts) and not _call_file(self._path, len(paths)).exists():
                name = _call_file(self._path, len(paths)).name
                raise ValueError(f"`checkpoint` {self._path} has runs but no {name} to say whose; use another folder")
        return len(paths), cohorts

    def _of_format_1(self, call: dict[str, Any]) -> list[Cohort]:
        """Its call does not list the runs of each cohort. Their files do, as far as they have been written."""
        same_call = call["runs"] == identity.of_runs(self._asked) and len(call["cohorts"]) == len(self._asked)
        grid, plain = call["runs"]["order of the grid"], "<object>" not in tree.leaves(call["runs"]["static"])
        settings, cohorts = {name: x for name, x in call["settings"].items() if name != "chunk"}, []
        for number, own in enumerate(call["cohorts"]):
            runs: dict[int, tuple[Config, Any]] = {}
            for path in self._path.glob(f"cohort-{number}-*.safetensors"):
                saved = checkpoints.part(path, "cohort")
                for place, config, record in zip(saved["places"], saved["configs"], saved["records"], strict=True):
                    runs[place] = config, identity.of_inputs(record["fingerprints"])
            if same_call and runs and runs.keys() <= (asked := self._asked[number].configs).keys():
                runs = {index: (self._named[index], runs.get(index, (None, None))[1]) for index in asked}
            configs, inputs = ([runs[place][i] for place in sorted(runs)] for i in (0, 1))
            described = own["facts"], own["algorithm"], call["versions"]
            cohorts.append(Cohort(configs, sorted(runs), inputs, grid, plain, settings, *described))
        # It has the labels of objects, where later files have their names.
        objects = [name for name, values in call["runs"]["static"].items() if "<object>" in values]
        stored = [config for cohort in cohorts for config in cohort.configs]
        unknown = [own | {name: object() for name in objects if isinstance(own[name], str)} for own in stored]
        named = iter(_named(unknown, stored))
        return [cohort._replace(configs=[next(named) for _ in cohort.configs]) for cohort in cohorts]

    def _take_stock(self, new: Sequence[Cohort]) -> None:
        """With the lock: find each run's files, and declare the new cohorts."""
        if _call_file(self._path, self._calls).exists():
            raise RuntimeError(f"`checkpoint` {self._path} is in use by another run; wait, or use another folder")
        for number in self._met:
            indices = dict(zip(self._cohorts[number].places, self._indices[number], strict=True))
            for path in self._path.glob(f"cohort-{number}-*.safetensors"):
                saved = checkpoints.part(path, "cohort")
                with files.blaming(path):
                    for place, at in zip(saved["places"], checkpoints.positions(saved), strict=True):
                        self._files.setdefault(indices[place], []).append((at, path.name))
        for index, chunk in self._owners.items():
            if (
                reached := max((int(at.step) for at, _ in self._files.get(index, ())), default=0)
            ) > chunk.options.steps:
                raise ValueError(
                    f"`steps` is {chunk.options.steps}, but `checkpoint` has reached step {reached} with the run "
                    f"{self._named[index]}; ask for at least that"
                )
        if new:
            files.write(_call_file(self._path, self._calls), "call", {"cohorts": [own._asdict() for own in new]})
        for left_over in self._path.glob(f".*{files.PARTIAL}"):
            left_over.unlink()

    def _declare(self, batch: RunBatch, sources: Sources) -> Cohort:
        first, indices = self._first_new_place, list(batch.configs)
        cohort = Cohort(
            configs=[self._named[index] for index in indices],
            places=[first + index for index in indices],
            inputs=[identity.of_inputs(sources.fingerprints[index]) for index in indices],
            grid=list(batch.inputs.grid),
            plain=all(x is self._named[index][name] for index in indices for name, x in batch.configs[index].items()),
            settings=_settings(batch.options),
            versions=versions(),
            **(batch.facts or {}),
        )
        self._cohorts.append(cohort)
        self._indices.append(indices)
        return cohort

    @functools.cached_property
    def _first_new_place(self) -> int:
        return max((place + 1 for cohort in self._cohorts for place in cohort.places), default=0)

    @functools.cached_property
    def _covers(self) -> int:
        whole = len(self._where) == len(self._owners) and len({chunk.options.steps for chunk in self._asked}) == 1
        return 1 + max(map(self._place, self._owners)) if whole else 0

    def _place(self, index: int) -> int:
        number, row = self._where[index]
        return self._cohorts[number].places[row]

    # Whether the call is the same

    def _as_declared(self, number: int, like: RunBatch) -> RunBatch:
        """A saved cohort, with the algorithm, the static values and the options of a chunk of this call."""
        indices, grid = self._indices[number], self._cohorts[number].grid
        static = {name: x for name, x in next(iter(like.configs.values())).items() if name not in ("seed", *grid)}
        configs = {index: self._configs[index] | ({} if index in self._owners else static) for index in indices}
        # Beside this call's own values, so that a mixture of booleans and numbers has the dtype that it had.
        inputs = inputs_of([*configs.values(), *self._one_of_each_type], grid)
        return replace(like, configs=configs, inputs=tree.take(inputs, as_index(range(len(indices)))))

    @functools.cached_property
    def _one_of_each_type(self) -> list[Config]:
        own, grid = self._configs[: len(self._owners)], self._asked[0].inputs.grid
        return list({tuple(type(config[name]) for name in grid): config for config in own}.values())

    def _asked_of(self, batch: RunBatch) -> Iterator[tuple[list[int], Options]]:
        """The rows of a started batch that this call asks for, in groups with their own options."""
        indices = list(batch.configs)
        for rows in grouped(batch.among(self._owners), lambda row: id(self._owners[indices[row]].options)):
            yield rows, replace(self._owners[indices[rows[0]]].options, compile=batch.options.compile)

    def _check_names(self) -> None:
        own, is_fit = self._asked[0], not self._asked[0].algorithm.vmapped
        for cohort in (cohort for cohort in self._cohorts if cohort.configs):
            before, after = (
                {"names in `grid`": sorted(grid), "names in `static`": sorted(config.keys() - {"seed", *grid})}
                | ({"seed": config["seed"]} if is_fit else {})
                for grid, config in ((cohort.grid, cohort.configs[0]), (own.inputs.grid, self._named[0]))
            )
            self._refuse(identity.compared(before, after))

    def _check(self, number: int, batch: RunBatch, sources: Sources, options: Sequence[Options]) -> None:
        """What follows from an earlier difference is left out of the message."""
        cohort = self._cohorts[number]
        inputs = [identity.of_inputs(sources.fingerprints[index]) for index in self._indices[number]]
        pairs = zip(cohort.inputs, inputs, strict=True)
        found: list[str] = next((identity.compared(old, new) for old, new in pairs if old and old != new), [])
        found += next(filter(None, (identity.compared(cohort.settings, _settings(own)) for own in options)), [])
        if self._most and number in self._met and self._most < (size := len(batch.among(self._owners))):
            found.append(f"chunk: is now {self._most}, but {size} of the saved runs train together")
        self._refuse(found)
        if batch.facts and (found := identity.compared(cohort.facts, batch.facts["facts"])):
            # Descriptions and versions decide nothing, but they often explain a different graph.
            notes = [{"algorithm": cohort.algorithm, "versions": cohort.versions}]
            notes.append({"algorithm": batch.facts["algorithm"], "versions": versions()})
            self._refuse(identity.compared(*notes) + found)

    def _check_without_common_runs(self, started: RunBatch, sources: Sources) -> None:
        """One saved cohort stands for all: if possible one with static values of this call."""
        if not (numbers := [number for number, cohort in enumerate(self._cohorts) if cohort.configs]):
            return
        static = [name for name in self._named[0] if name not in ("seed", *started.inputs.grid)]
        firsts = [self._named[next(iter(chunk.configs))] for chunk in self._asked]
        keys = value_keys([*firsts, *(self._cohorts[number].configs[0] for number in numbers)], static)
        likes = dict(zip(keys, self._asked, strict=False))
        number, like = max(zip(numbers, map(likes.get, keys[len(firsts) :]), strict=True), key=lambda own: bool(own[1]))
        cohort, options = self._cohorts[number], started.options
        old, size = cohort.configs[0], cohort.settings["batch_size"]
        is_setting = any(
            name != "seed" and same(old[name], size) and same(x, options.batch_size)
            for name, x in started.configs[started.trial.run].items()
        )
        if is_setting or any(chunk.options.batch_size != options.batch_size for chunk in self._asked):
            options = replace(options, batch_size=size)
        shared = identity.of_inputs(sources.fingerprints[started.trial.run])
        before = shared | {name: x for name, x in (cohort.inputs[0] or {}).items() if name not in sources.per_run}
        self._refuse(identity.compared(before, shared) + identity.compared(cohort.settings, _settings(options)))
        if like is None and cohort.plain:
            values = {name: cohort.configs[0][name] for name in static}
            algorithm = BatchedAlgorithm(functools.partial(started.algorithm.make, **values))
            like = replace(self._asked[0], algorithm=algorithm, configs={0: cohort.configs[0]})
        if like is None:
            return
        try:
            chunk = replace(self._as_declared(number, like), options=options)
            given = sources.load(chunk.configs)
            with turns.exclusive():
                batch = setup.start(chunk, given)[0]
                batch = replace(batch, facts=identity.of_batch(batch, given))
        except Exception:  # the user's functions need not know the values that this call does not ask for
            return
        self._check(number, batch, sources, [options])

    def _refuse(self, differences: Sequence[str]) -> None:
        if differences:
            listed = "".join(f"\n- {difference}" for difference in differences)
            raise ValueError(
                f"`checkpoint` {self._path} belongs to a different call, and was left as it is. Use another folder, "
                f"or undo these changes:{listed}"
            )


def _settings(options: Options) -> dict[str, Any]:
    """Halving only decides how far a run gets, so the runs in a folder are the same with any such rule or none."""
    return options.settings() | ({"stop": None} if options.halving else {})


def _named(configs: Sequence[Config], stored: Sequence[Config]) -> list[Config]:
    """With each object, such as a function, under a name that another process and a longer list also give it."""
    seen = Counter[tuple[str, str]]()

    @functools.cache
    def name_of(name: str, label: str) -> str:
        text = re.sub(r" at 0x\w+| #\d+$", "", label)
        seen[name, text] += 1
        return text if seen[name, text] == 1 else f"{text} #{seen[name, text]}"

    pairs = zip(configs, stored, strict=True)
    return [{name: x if x is config[name] else name_of(name, x) for name, x in own.items()} for config, own in pairs]


def _call_file(folder: Path, number: int) -> Path:
    return folder / (f"call-{number}.safetensors" if number else "call.safetensors")


def _short_hash(*values: object) -> str:
    return "x" + digest([repr(values)])[1:13]
