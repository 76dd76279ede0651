"""`kvshm verify`: its flags and its table. The trials are in `kvshm/_verify`."""

import shutil
import signal
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kvshm._cli.command import Command
from kvshm._serve import Server, serve
from kvshm._verify.child import run_in_child
from kvshm._verify.findings import Findings, Trial
from kvshm.connector.vllm.compat.releases import UNTESTED_VARIABLE
from kvshm.shm_layout.errors import Error

_ROW = "  {:16}{:>7}{:>8}{:>9}{:>17}{:>14}{:>13}{:>9}{:>8}"


class VerifyCommand(Command):
    """Takes its own few flags from anywhere in the line, and leaves all else for vLLM."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with_value = {name for it in self.params for name in it.opts if name.startswith("--")}
        own: list[str] = []
        others: list[str] = []
        for before, word in zip(["", *args], args, strict=False):
            is_own_flag = word.partition("=")[0].replace("_", "-") in with_value
            is_own_value = before.replace("_", "-") in with_value
            is_own = is_own_flag or is_own_value or word in ctx.help_option_names
            (own if is_own else others).append(word)

        if own and own[-1].replace("_", "-") in with_value:
            return super().parse_args(ctx, own)  # which says that its value is missing
        return super().parse_args(ctx, [*own, "--", *others])


def verify(
    model: Annotated[str, Argument(help="As for `vllm serve`.", show_default=False)],
    flags: Annotated[
        list[str] | None, Argument(help="The engine's flags, as for `vllm serve`.")
    ] = None,
    transport: Annotated[
        str | None, Option(help="Only this route; by default, each that the machine has.")
    ] = None,
    l1_size_gb: Annotated[str, Option(help="Of its server, which holds two prompts.")] = "2",
) -> None:
    """Prove on this model, vLLM and card that a hit equals a recomputation; exit 1 if not."""
    from kvshm.connector.attach import parse_transport

    if model.startswith("-"):
        raise Error(f"the model comes before vLLM's flags: kvshm verify MODEL {model} ...")
    waiting = ["auto" if transport is None else parse_transport(transport)]
    if not find_spec("vllm"):
        raise Error("vLLM is not installed here; run kvshm verify in vLLM's own environment")
    for number in signal.SIGTERM, signal.SIGHUP:  # so that the engine is stopped too
        signal.signal(number, signal.default_int_handler)
    logs, faults, proved = Path(tempfile.mkdtemp(prefix="kvshm-verify-")), [], []
    while waiting:
        asked = waiting.pop(0)
        log = logs / f"{asked}.log"
        with _serve(l1_size_gb) as server:
            print(f"Starting vLLM with transport {asked}; its log is {log}", flush=True)
            try:
                findings = run_in_child(model, flags or [], server.url, asked, log)
            except Error as error:
                faults.append(f"{asked}: {error}")
                continue
        _print_findings(findings)
        faults += [f"{findings.route}: {fault}" for fault in findings.faults()]
        proved.append(findings.route)
        if transport is None and asked == "auto":
            waiting = _routes_after(findings.route)
    if faults:
        raise Error(*faults, f"not verified; vLLM's logs are in {logs}")
    shutil.rmtree(logs)
    print(f"Verified on {', '.join(proved)}: a hit gives the answer of a recomputation.")
    print(f"This ran with {UNTESTED_VARIABLE}=1. Set that only if your engine's log asks for it.")


def _serve(l1_size_gb: str) -> Server:
    try:
        return serve(l1_size_gb, log_level="error")
    except Error as error:  # which speaks of the library's keyword
        raise Error(str(error).replace("l1_size_gb", "--l1-size-gb")) from None


def _routes_after(best: str) -> list[str]:
    """`auto` takes the first route that works, so the machine has none of those before it."""
    from kvshm.transport.routes import ROUTES

    names = list(ROUTES)
    return names[names.index(best) + 1 :]


def _print_findings(found: Findings) -> None:
    print(f"\nOn {found.route}, with vLLM {found.vllm_release} and chunks of {found.chunk_tokens}")
    print(f"  {'':16}{'Tokens':>24}{'Distance of the hit':>31}{'First token, ms':>30}")
    print(
        _ROW.format(
            *("", "prompt", "loaded", "own hit"),
            *("from recomputed", "from own hit"),
            *("recomputed", "own hit", "kvshm"),
        )
    )
    for trial in found.trials:
        print(_row(trial))
    print(f"  {'allowed':40}{found.allowance:17.2g}{found.allowance_from_own:14.2g}")
    print(f"  {'after a failed load':40}{found.after_failed_load:17.2g}")
    print(f"  {'after a load of wrong KV':40}{found.after_wrong_load:17.2g}\n", flush=True)


def _row(trial: Trial) -> str:
    from_own = trial.from_own if trial.own_tokens == trial.loaded_tokens else None
    distances = ("-" if it is None else f"{it:.2g}" for it in (trial.from_recomputed, from_own))
    seconds = trial.recomputed_s, trial.own_s, trial.loaded_s
    times = ("-" if it is None else f"{it * 1e3:.1f}" for it in seconds)
    tokens = trial.prompt_tokens, trial.loaded_tokens, trial.own_tokens
    return _ROW.format(trial.name, *tokens, *distances, *times)
