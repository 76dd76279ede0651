"""What every command checks of its arguments, beyond what typer does."""

import itertools
from typing import Any

from typer.core import TyperCommand, TyperOption

from kvshm.shm_layout.errors import Error


class Command(TyperCommand):
    """Refuses a flag that lacks its value, where typer would take the next flag for that value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [it for it in self.params if isinstance(it, TyperOption) and not it.is_flag]
        needs_value = {name for option in options for name in option.opts}
        for flag, following in itertools.pairwise(args):
            is_flag = following.startswith("--") or following in ctx.help_option_names
            if is_flag and flag.replace("_", "-") in needs_value:
                raise Error(
                    f"{flag} lacks its value, as {following!r} is a flag; give it one, "
                    f"or write {flag}=VALUE if the value starts with a hyphen"
                )
        return super().parse_args(ctx, args)
