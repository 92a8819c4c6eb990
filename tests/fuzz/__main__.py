"""Fuzzes the project's parsers with atheris, one target after another.

Each target is a module of this package with two functions: `seeds()` gives inputs to start from,
and `check(data)` raises if the parser mishandles an input. A run goes on after a find, and keeps
one input for each place that raised.
"""

import argparse
import hashlib
import importlib
import logging
import subprocess
import sys
import time
import traceback
from pathlib import Path

from tests.fuzz import TARGETS, mutations

LONGEST_INPUT = 8192
# Instrumented code is about ten times slower, and an ordinary input takes a few milliseconds.
MOST_CPU_SECONDS = 1.0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"default: {' '.join(TARGETS)}")
    parser.add_argument("--seconds", type=int, default=300, help="for each target")
    parser.add_argument("--folder", type=Path, default=Path(".fuzz"), help="for corpora and finds")
    parser.add_argument("--again", type=Path, help="check this find again, with no fuzzing")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(sorted(unknown))}")
    logging.disable()
    if options.again:
        load(options.again.parent.parent.name).check(options.again.read_bytes())
    elif options.child:
        fuzz(options.targets[0], options.seconds, options.folder / options.targets[0])
    else:
        results = [
            run(name, options.seconds, options.folder) for name in options.targets or TARGETS
        ]
        sys.exit(0 if all(results) else 1)


def load(name):
    return importlib.import_module(f"tests.fuzz.{name}")


def run(name, seconds, folder):
    """Fuzz one target, in a child because libFuzzer never returns. Return whether it was clean."""
    (finds := folder / name / "finds").mkdir(parents=True, exist_ok=True)
    for old in finds.iterdir():  # In the corpus they are tried again, and come back if they fail.
        old.replace(folder / name / "corpus" / old.name)
    command = [sys.executable, "-m", "tests.fuzz", name, "--child"]
    with (log := folder / name / "log").open("w") as output:
        arguments = [f"--seconds={seconds}", f"--folder={folder}"]
        status = subprocess.run([*command, *arguments], stderr=output).returncode
    done = [line for line in log.read_text(errors="replace").splitlines() if line[:5] == "Done "]
    found = sorted(finds.iterdir())
    print(f"{name}: {done[0] if done else f'it broke off; see {log}'}; {len(found)} finds")
    for path in found:
        print(f"  python -m tests.fuzz --again {path}")
    sys.stdout.flush()
    return status == 0 and not found


def fuzz(name, seconds, folder):
    import atheris

    with atheris.instrument_imports(include=["gpustream"]):
        target = load(name)
    (corpus := folder / "corpus").mkdir(exist_ok=True)
    seeds = list(target.seeds())
    for seed in seeds:
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)

    def try_input(data):
        started = time.process_time()
        try:
            target.check(data)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            keep(data, f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}")
        if time.process_time() - started > MOST_CPU_SECONDS:
            keep(data, "slow")

    def keep(data, what):
        path = folder / "finds" / what
        if not path.exists() or len(data) < path.stat().st_size:
            path.write_bytes(data)

    flags = [f"-max_total_time={seconds}", f"-max_len={LONGEST_INPUT}", "-len_control=0"]
    flags += ["-timeout=60", "-rss_limit_mb=1024", f"-artifact_prefix={folder}/finds/"]
    # `Fuzz` replaces `atheris.Mutate` with the working one, so it is looked up at each call.
    mutator = mutations.Mutator(seeds, lambda data, most: atheris.Mutate(data, most))
    atheris.Setup([name, *flags, str(corpus)], try_input, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
