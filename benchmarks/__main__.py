"""Run the whole suite, or the parts named, and print the results as Markdown."""

import subprocess
import sys
from functools import partial

from benchmarks import report
from benchmarks.support import parts
from benchmarks.support.remote import ROOT, Process

# These print their own results, which are kept as text.
SCRIPTS = (
    "pipeline",
    "planning",
    "weights",
    "scheduler_step",
    "l2",
    "l2_first_token",
    "eviction",
    "gpu",
)


def main():
    names = [*report.PARTS, *SCRIPTS]
    parser = parts.parser(__doc__)
    parser.add_argument("only", nargs="*", metavar="PART", help=", ".join(names))
    options = parser.parse_args()
    if unknown := set(options.only) - set(names):
        parser.error(f"no part is called {', '.join(unknown)}; choose from {', '.join(names)}")
    failed = []
    for name in options.only or names:
        if name in SCRIPTS:
            try:
                parts.record(name, partial(_run_script, name), options)
            except parts.Skipped as reason:
                parts.say(f"    skipped: {reason}")
            except RuntimeError as error:
                parts.say(f"    {error}")
                failed.append(name)
        elif _run_part(name, options) not in (0, parts.SKIPPED_STATUS):
            failed.append(name)
    # What an earlier run left of a part that has now failed must not pass for its result.
    parts.forget(failed, options.results)
    print(report.markdown(parts.load(options.results)))
    parts.say(f"The figures are in {options.results}")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


def _run_part(name, options):
    """In a process of its own, so that it meets none of another's threads or memory."""
    command = [sys.executable, "-m", f"benchmarks.{name}", "--model", options.model]
    command += ["--results", options.results.resolve(), *["--quick"] * options.quick]
    command += ["--trace", options.trace.resolve()] if options.trace else []
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL).returncode


def _run_script(name, options):
    with Process(
        [sys.executable, "-m", f"benchmarks.{name}", *["--quick"] * options.quick]
    ) as script:
        if (status := script.process.wait()) == parts.SKIPPED_STATUS:
            raise parts.Skipped(script.log.strip())
        if status:
            raise script.failure(f"benchmarks.{name} failed")
        return {"output": script.log}


if __name__ == "__main__":
    main()
