"""vLLM's real configurations, without an engine. These functions run within a host's process."""

import dataclasses
import logging
import os
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch


def build_config(model, then=(), media=None, commit=None, suffix="", unknown=None, **arguments):
    """`then` sets what vLLM resolves later in its start, or refuses for this tiny model."""
    from huggingface_hub import ResolvedRevision
    from vllm import EngineArgs
    from vllm.config import MultiModalConfig
    from vllm.platforms import current_platform

    # The CPU platform would undo a GPU's settings, and on 0.35 demands Triton.
    type(current_platform).check_and_update_config = classmethod(lambda cls, config: None)
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 2048}
    config = EngineArgs(model, **defaults | arguments).create_engine_config()
    if media is not None:
        config.model_config.multimodal_config = MultiModalConfig(**media)
    for path, value in dict(then).items():
        *steps, name = path.split(".")
        section = config
        for step in steps:
            section = getattr(section, step)
        assert hasattr(section, name), path
        setattr(section, name, value)
    if commit:
        config.model_config.model = "org/model"
        config.model_config.revision = ResolvedRevision(commit)
    if unknown:
        add_field(config, *unknown)
    config.instance_id += suffix
    return config


def add_field(config, path, value, declared):
    """As a later release would: `declared` are the arguments of pydantic's Field."""
    import pydantic

    section = config
    for step in filter(None, path.split(".")):
        section = getattr(section, step)
    kind = type(section)
    novel = "novel", object, dataclasses.field(default=pydantic.Field(**declared))
    section.__class__ = dataclasses.make_dataclass(kind.__name__, [novel], bases=(kind,))
    section.novel = value


def identify(model, env=(), release=None, while_starting=None, weights="files", **arguments):
    import vllm

    from kvshm.connector.vllm.keys import identity

    with patch.dict(os.environ, env), patch.object(identity, "log", spec=logging.Logger) as log:
        config = build_config(model, **arguments)
        if while_starting:
            time.sleep(0.02)  # files are stamped by a coarser clock
            Path(model, while_starting).touch()
        with patch.object(vllm, "__version__", release or vllm.__version__):
            found = identity.identify(config, weights)
    warnings = [call.args[0] % call.args[1:] for call in log.warning.call_args_list]
    return SimpleNamespace(
        identity=found.given(b"").digest, by_content=not found.by_files, warnings=warnings
    )


def declared_fields():
    """For each section that the table opens, its fields, and whether each holds a section."""
    from vllm.config import VllmConfig

    from kvshm.connector.vllm.keys.field_table import SECTIONS

    classes = {
        name: kind
        for module in [module for name, module in sys.modules.items() if "vllm.config" in name]
        for name, kind in vars(module).items()
        if name.endswith("Config") and dataclasses.is_dataclass(kind)
    }
    found, waiting = {}, [("", VllmConfig)]
    for path, kind in waiting:
        found[path] = {}
        for field in dataclasses.fields(kind):
            nested = [classes[x] for x in re.findall(r"\w+", str(field.type)) if x in classes]
            found[path][field.name] = bool(nested)
            if nested and (inner := f"{path}.{field.name}".lstrip(".")) in SECTIONS:
                waiting.append((inner, nested[0]))
    return found
