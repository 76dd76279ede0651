"""How release 0.1.0 wrote `models/`, `l2/` and `identities.json`. Never run it on later code.

Into a built checkout of commit 74e8029, copy this folder, `tests/engine/configs.py` and
`tests/support/releases.py`. There, run `python -m tests.engine.release_0_1_0.write`.
"""

import json
import tempfile
from pathlib import Path

from tests.engine import configs, models
from tests.engine.harness import Host
from tests.engine.release_0_1_0 import cases
from tests.l2.support import flushed
from tests.support import releases
from tests.support.servers import ServerProcess

_RELEASES = "0.32", "0.33", "0.34", "0.35"
_SMALL = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 32, "num_key_value_heads": 1}
_MODELS = {
    "llama": ("llama", {"head_dim": 32}),
    "two_heads": ("llama", {"head_dim": 32, "num_key_value_heads": 2}),
    "sliding_window": ("sliding_window", {"head_dim": 32, "query_pre_attn_scalar": 32}),
    "mamba2": ("mamba2", {"mamba_d_head": 32, "shared_intermediate_size": 32}),
}


def write_models(folder):
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    for name, (kind, sizes) in _MODELS.items():
        config = AutoConfig.for_model(**models._BASE | models._MODELS[kind] | _SMALL | sizes)
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / name)
    adapter = Path(models.write_adapter(folder / "adapter"))
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.lora_{half}.weight": (
            torch.randn(shape) * 0.2
        )
        for layer in (0, 1)
        for target in ("k_proj", "v_proj")
        for half, shape in [("A", (8, 64)), ("B", (32, 8))]
    }
    save_file(weights, adapter / "adapter_model.safetensors")


def write_objects(scratch):
    server = ServerProcess(scratch / "server.log", "--l2", (cases.FOLDER / "l2").as_uri())
    try:
        with Host(scratch / "engines") as host:
            host.run(write_models, cases.FOLDER / "models")
            for name in cases.ENGINES:
                assert cases.ask(host, name, server.url).cached_tokens == 0
        flushed(server)
    finally:
        server.close()


def identities(scratch, release):
    with Host(scratch / release, releases.environment(release)) as host, host.fork() as process:
        return {
            name: process.call(configs.identify, cases.CONFIGURED_MODEL, **case).identity.hex()
            for name, case in cases.CONFIGURATIONS.items()
        }


if __name__ == "__main__":
    from tests.engine.release_0_1_0 import write  # a host cannot call functions of __main__

    with tempfile.TemporaryDirectory() as scratch:
        write.write_objects(Path(scratch))
        found = {release: identities(Path(scratch), release) for release in _RELEASES}
    (cases.FOLDER / "identities.json").write_text(json.dumps(found, indent=1) + "\n")
